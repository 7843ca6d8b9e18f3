"""Checks on a request that need no state, and so run on gRPC's threads."""

from dataclasses import dataclass

import numpy as np
import torch
from grpc import StatusCode
from torch import Tensor

from splitaudit_core.runtime.files import Weights
from splitaudit_core.tasks.base import Task
from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_core.wire.codec import decode
from splitaudit_core.wire.named_tensors import LARGEST_INTEGER, CutFormat
from splitaudit_server.rpc.calls import Predict, Refusal, Step, Sync


@dataclass(frozen=True)
class Validator:
    cut: CutFormat
    task: Task
    client_weights: Weights  # Only their names, shapes and dtypes matter.

    def step(self, message: pb.StepRequest) -> Step:
        activations, labels = self._packed(message), decode(message.labels, "labels")
        if fault := self.task.label_fault(labels, len(activations)):
            raise _invalid(fault)
        return Step(message.epoch, message.step, activations, labels)

    def predict(self, message: pb.PredictRequest) -> Predict:
        return Predict(0, message.step, self._packed(message))

    def _packed(self, message: pb.StepRequest | pb.PredictRequest) -> Tensor:
        activations, extras = self._activations(message.activations), {}
        if set(message.extras) != {extra.name for extra in self.cut.extras}:
            raise _invalid(f"the extras of this cut are: {', '.join(each.name for each in self.cut.extras) or 'none'}")
        for extra in self.cut.extras:
            extras[extra.name] = tensor = decode(message.extras[extra.name], extra.name)
            _require_form(tensor, extra.name, extra.dtype, (len(activations), *extra.shape))
            if extra.dtype == torch.int64 and (np.abs(tensor.numpy().astype(np.float64)) > LARGEST_INTEGER).any():
                raise _invalid(f"{extra.name} must lie within {LARGEST_INTEGER:,} of zero")
        return self.cut.pack(activations, extras)

    def _activations(self, message: pb.Tensor) -> Tensor:
        activations = decode(message, "activations")
        if activations.dtype not in (torch.float32, torch.bfloat16):
            raise _invalid(f"activations must be float32 or bfloat16, not {activations.dtype}")
        if activations.dim() == 0 or activations.shape[1:] != self.cut.shape:
            raise _invalid(f"activations must be shaped rows x {self.cut.shape}, not {tuple(activations.shape)}")
        if not len(activations):
            raise _invalid("a step needs at least one row")
        _require_finite(activations, "activations")
        return activations

    def sync(self, message: pb.SyncRequest) -> Sync:
        if missing := [name for name in self.client_weights if name not in message.client_weights]:
            raise _invalid(f"the weights lack {missing[0]}")
        if (count := len(message.client_weights)) != len(self.client_weights):
            raise _invalid(f"{count} weights came, and the client-side model has {len(self.client_weights)}")
        weights = {name: decode(message.client_weights[name], name) for name in self.client_weights}
        for name, tensor in weights.items():
            expected = self.client_weights[name]
            _require_form(tensor, name, expected.dtype, tuple(expected.shape))
            if name.endswith("running_var") and tensor.min() < 0:
                raise _invalid(f"{name} holds a negative variance")
        return Sync(message.epoch, weights)


def _require_form(tensor: Tensor, name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if (tensor.dtype, tensor.shape) != (dtype, shape):
        raise _invalid(f"{name} must be {dtype} of shape {shape}, not {tensor.dtype} of shape {tuple(tensor.shape)}")
    _require_finite(tensor, name)


def _require_finite(tensor: Tensor, name: str) -> None:
    # NumPy, because torch would start a pool of threads for each of gRPC's.
    if tensor.dtype == torch.bfloat16:
        exponent = 0x7F80
        finite = (tensor.view(torch.int16).numpy() & exponent) != exponent
    else:
        finite = np.isfinite(tensor.numpy())
    if not finite.all():
        raise _invalid(f"NaN or infinity in {name}")


def _invalid(reason: str) -> Refusal:
    return Refusal(StatusCode.INVALID_ARGUMENT, reason)

"""Checks on a request that need no state, and so run on gRPC's threads."""

from dataclasses import dataclass

import numpy as np
import torch
from grpc import StatusCode
from torch import Tensor

from splitaudit_core.runtime.files import Weights
from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_core.wire.codec import decode
from splitaudit_server.rpc.calls import Predict, Refusal, Step, Sync


@dataclass(frozen=True)
class Validator:
    activation_shape: tuple[int, ...]
    classes: int
    client_weights: Weights  # Only their names, shapes and dtypes matter.

    def step(self, message: pb.StepRequest) -> Step:
        activations, labels = self._activations(message.activations), decode(message.labels, "labels")
        if labels.dtype != torch.int64:
            raise _invalid(f"labels must be int64, not {labels.dtype}")
        if labels.shape != (rows := len(activations),):
            raise _invalid(f"labels must be shaped ({rows},), one for each row, not {tuple(labels.shape)}")
        if labels.min() < 0 or labels.max() >= self.classes:
            raise _invalid(f"labels must be from 0 to {self.classes - 1}")
        return Step(message.epoch, message.step, activations, labels)

    def predict(self, message: pb.PredictRequest) -> Predict:
        return Predict(0, message.step, self._activations(message.activations))

    def _activations(self, message: pb.Tensor) -> Tensor:
        activations = decode(message, "activations")
        if activations.dtype not in (torch.float32, torch.bfloat16):
            raise _invalid(f"activations must be float32 or bfloat16, not {activations.dtype}")
        if activations.dim() == 0 or activations.shape[1:] != self.activation_shape:
            raise _invalid(f"activations must be shaped rows x {self.activation_shape}, not {tuple(activations.shape)}")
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
            if (tensor.dtype, tensor.shape) != (expected.dtype, expected.shape):
                raise _invalid(
                    f"{name} must be {expected.dtype} of shape {tuple(expected.shape)}, "
                    f"not {tensor.dtype} of shape {tuple(tensor.shape)}"
                )
            _require_finite(tensor, name)
            if name.endswith("running_var") and tensor.min() < 0:
                raise _invalid(f"{name} holds a negative variance")
        return Sync(message.epoch, weights)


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

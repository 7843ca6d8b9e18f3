"""The server-side layers: activations and labels in, the gradient out."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from grpc import StatusCode
from torch import Tensor, nn
from torch.nn import functional as F

from splitaudit_core.engine import Engine, all_finite
from splitaudit_core.optimise import MomentumSGD
from splitaudit_core.settings import TrainingSettings
from splitaudit_server.calls import Refusal, Step

Arithmetic = Callable[[], AbstractContextManager[object]]


class FrozenLayers:
    """Answers in eval mode and true float32, and never changes."""

    def __init__(self, module: nn.Module, engine: Engine) -> None:
        self._module = module.eval().requires_grad_(False)
        self._device = engine.device

    def gradient(self, step: Step) -> Tensor:
        return _differentiate(self._module, step, [], self._device, nullcontext)[1]


class LearningLayers:
    """Answers in training mode, and learns from every batch that it answers."""

    def __init__(self, module: nn.Module, engine: Engine, settings: TrainingSettings, *, under_attack: bool) -> None:
        self.optimiser = MomentumSGD(module, settings)
        self._module = module.train()
        self._device = engine.device
        self._arithmetic: Arithmetic = nullcontext if under_attack else engine.fast
        self._buffers = list(module.buffers())
        self._pending: list[Tensor] = []

    def gradient(self, step: Step) -> tuple[float, Tensor]:
        """The loss and the gradient. The weights move at the next `update`."""
        statistics = [buffer.clone() for buffer in self._buffers]
        try:
            loss, gradient, weight_gradients = _differentiate(
                self._module, step, self.optimiser.parameters, self._device, self._arithmetic
            )
            # A finite norm keeps every entry under 2e19, so the update cannot overflow either.
            if not all_finite(nn.utils.get_total_norm(weight_gradients).to(self._device), *self._buffers):
                raise _overflow()
        except Refusal:
            for buffer, earlier in zip(self._buffers, statistics, strict=True):
                buffer.copy_(earlier)
            raise
        if self._pending:
            weight_gradients = [total + part for total, part in zip(self._pending, weight_gradients, strict=True)]
        self._pending = weight_gradients
        return loss.item(), gradient

    def update(self, learning_rate: float) -> None:
        """Apply the sum of the gradients since the last update."""
        if self._pending:
            self.optimiser.step(self._pending, learning_rate)
            self._pending = []


def _differentiate(
    module: nn.Module, step: Step, weights: Sequence[Tensor], device: torch.device, arithmetic: Arithmetic
) -> tuple[Tensor, Tensor, list[Tensor]]:
    activations = step.activations.to(device).detach().requires_grad_()
    try:
        with arithmetic():
            logits = module(activations.to(torch.float32, copy=True))  # A copy, as the first layer may work in place.
    except ValueError:
        if len(activations) > 1:
            raise
        raise Refusal(StatusCode.INVALID_ARGUMENT, "BatchNorm needs more than one row") from None
    loss = F.cross_entropy(logits.float(), step.labels.to(device))
    gradient, *weight_gradients = torch.autograd.grad(loss, [activations, *weights], materialize_grads=True)
    if not all_finite(loss, gradient):
        raise _overflow()
    return loss, gradient.contiguous().cpu(), weight_gradients


def _overflow() -> Refusal:
    return Refusal(StatusCode.OUT_OF_RANGE, "these activations overflow the server's layers")

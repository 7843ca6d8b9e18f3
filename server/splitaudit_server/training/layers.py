"""The server-side layers: activations and labels in, the gradient out."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from grpc import StatusCode
from torch import Tensor, nn

from splitaudit_core.optim.sgd import NamedSGD
from splitaudit_core.runtime.compute import Compute, all_finite, peak
from splitaudit_core.settings import TrainingSettings
from splitaudit_core.tasks.base import Task
from splitaudit_server.rpc.calls import Refusal, Step
from splitaudit_server.training.limits import MAX_ACTIVATION, too_large

Arithmetic = Callable[[], AbstractContextManager[object]]
Screen = Callable[[Tensor], None]  # It sees a step's logits before anything is learned, and may refuse the step.

OVERFLOW = "these activations overflow the server's layers"


class ForwardPass:
    def __init__(self, module: nn.Module, activations: Tensor, arithmetic: Arithmetic) -> None:
        self.activations = activations.detach().requires_grad_()
        try:
            with arithmetic():
                # A copy, as the first layer may work in place.
                self.logits = module(self.activations.to(torch.float32, copy=True)).float()
        except IndexError:
            raise Refusal(
                StatusCode.INVALID_ARGUMENT, "an extra holds an index that the model has no entry for"
            ) from None

    def differentiate(
        self, task: Task, labels: Tensor, weights: Sequence[Tensor] = ()
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The loss, and its gradients for the activations and for `weights`."""
        loss = task.losses(self.logits, labels.to(self.logits.device)).mean()
        gradient, *weight_gradients = torch.autograd.grad(
            loss, [self.activations, *weights], materialize_grads=True, retain_graph=not weights
        )
        if not all_finite(loss, gradient):
            raise too_large(OVERFLOW)
        return loss, gradient.contiguous().cpu(), weight_gradients


class FrozenLayers:
    """Answers in eval mode and float32, and never changes."""

    def __init__(self, module: nn.Module, task: Task, compute: Compute) -> None:
        self._module, self._task, self._compute = module.eval().requires_grad_(False), task, compute
        self._latest: ForwardPass | None = None

    def gradient(self, step: Step, screen: Screen = lambda logits: None) -> Tensor:
        forward = self._forward(step.activations)
        gradient = forward.differentiate(self._task, step.labels)[1]
        screen(forward.logits.detach())
        return gradient

    def log_probabilities(self, activations: Tensor) -> Tensor:
        if not all_finite(result := self._forward(activations).logits.detach().log_softmax(1)):
            raise too_large(OVERFLOW)
        return result

    def _forward(self, activations: Tensor) -> ForwardPass:
        """Many attacks send one batch with label after label, and those steps can share a forward pass."""
        activations, latest = activations.to(self._compute.device), self._latest
        if latest and latest.activations.dtype == activations.dtype and latest.activations.equal(activations):
            return latest
        self._latest, earlier_state = None, self._compute.random_state()
        forward = ForwardPass(self._module, activations, self._compute.fast_float32)
        if self._compute.random_state().equal(earlier_state):  # Else a user's layer is random in eval mode too.
            self._latest = forward
        return forward


class LearningLayers:
    """Answers in training mode, and learns from every batch that it answers."""

    def __init__(
        self,
        module: nn.Module,
        task: Task,
        compute: Compute,
        settings: TrainingSettings,
        *,
        gradient_limit: float,
        under_attack: bool,
    ) -> None:
        self.optimiser, self._task = NamedSGD(module, settings), task
        self._module, self._device, self._gradient_limit = module.train(), compute.device, gradient_limit
        self._arithmetic: Arithmetic = compute.fast_float32 if under_attack else compute.fast
        # A mask may hold infinities from the start.
        self._buffers = [buffer for buffer in module.buffers() if all_finite(buffer)]
        self.losses: list[float] = []

    def gradient(self, step: Step, screen: Screen) -> Tensor:
        """The weights move at the optimiser's next `update`."""
        if peak(step.activations) > MAX_ACTIVATION:
            raise too_large(f"activations over {MAX_ACTIVATION:g} could overflow the server's layers")
        statistics = [buffer.clone() for buffer in self._buffers]
        try:
            forward = ForwardPass(self._module, step.activations.to(self._device), self._arithmetic)
            loss, gradient, weight_gradients = forward.differentiate(self._task, step.labels, self.optimiser.parameters)
            if not (nn.utils.get_total_norm(weight_gradients) <= self._gradient_limit and all_finite(*self._buffers)):
                raise too_large(OVERFLOW)
            screen(forward.logits.detach())
        except Refusal:
            for buffer, earlier in zip(self._buffers, statistics, strict=True):
                buffer.copy_(earlier)
            raise
        self.optimiser.add(weight_gradients)
        self.losses.append(loss.item())
        return gradient

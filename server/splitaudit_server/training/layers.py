"""The server-side layers: activations and labels in, the gradient out."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress

import torch
from grpc import StatusCode
from torch import Tensor, nn

from splitaudit_core.models.cutting.halves import DECOY
from splitaudit_core.models.cutting.split import SplitModel
from splitaudit_core.optim.sgd import NamedSGD
from splitaudit_core.runtime.compute import Compute, all_finite, peak
from splitaudit_core.runtime.files import Weights
from splitaudit_core.settings import TrainingSettings
from splitaudit_core.tasks.base import Task
from splitaudit_server.rpc.calls import Refusal, Step
from splitaudit_server.training.limits import MAX_ACTIVATION, gradient_limit, too_large

Arithmetic = Callable[[], AbstractContextManager[object]]
Screen = Callable[[Tensor], None]  # It sees a step's logits before anything is learned, and may refuse the step.

OVERFLOW = "these activations overflow the server's layers"


class ForwardPass:
    def __init__(self, module: nn.Module, activations: Tensor, arithmetic: Arithmetic, *, answers: bool = True) -> None:
        """Unless it `answers`, the activations get a gradient of zero, which saves part of the work."""
        self.activations = activations.detach().requires_grad_()
        inputs = self.activations if answers else activations.detach()
        try:
            with arithmetic():
                # A copy, as the first layer may work in place.
                self.logits = module(inputs.to(torch.float32, copy=True)).float()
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
        model: SplitModel,
        first: SplitModel,
        task: Task,
        compute: Compute,
        settings: TrainingSettings,
        *,
        rate: float,
        under_attack: bool,
    ) -> None:
        """`first` has the weights that limits are taken from, and `rate` is the peak learning rate."""
        arithmetic: Arithmetic = compute.fast_float32 if under_attack else compute.fast

        def learner(module: nn.Module, at_first: nn.Module) -> _Learner:
            limit = gradient_limit(list(at_first.parameters()), rate)
            return _Learner(module, task, compute.device, arithmetic, NamedSGD(module, settings), limit)

        self._real = learner(model.server, first.server)
        self._decoy = learner(model.decoy, first.decoy) if model.decoy and first.decoy else None
        learners = {"": self._real, f"{DECOY}.": self._decoy}
        self._optimisers = {prefix: each.optimiser for prefix, each in learners.items() if each}
        self.losses: list[float] = []  # Of the real layers.
        self.silent = False  # The decoy has served its epochs. It is kept as it was, and every answer is zero.

    def gradient(self, step: Step, screen: Screen) -> Tensor:
        """The weights move at the next `update`."""
        if peak(step.activations) > MAX_ACTIVATION:
            raise too_large(f"activations over {MAX_ACTIVATION:g} could overflow the server's layers")
        if not self._decoy:
            loss, gradient = self._real.learn(step, screen)
            self.losses.append(loss)
            return gradient
        if self.silent:
            screen(self._decoy.logits(step))
            gradient = torch.zeros_like(step.activations)
        else:
            gradient = self._decoy.learn(step, screen)[1]
        with suppress(Refusal):  # Even a refusal would say something of the real weights.
            self.losses.append(self._real.learn(step, lambda logits: None, answers=False)[0])
        return gradient

    def update(self, learning_rate: float, decoy_rate: float) -> None:
        self._real.optimiser.update(learning_rate)
        if self._decoy:
            self._decoy.optimiser.update(decoy_rate)

    def velocity(self) -> Weights:
        optimisers = self._optimisers.items()
        return {prefix + name: value for prefix, each in optimisers for name, value in each.velocity.items()}

    def load_velocity(self, velocity: Weights) -> None:
        for prefix, each in self._optimisers.items():
            each.load({name: velocity[prefix + name] for name in each.velocity})


class _Learner:
    def __init__(
        self,
        module: nn.Module,
        task: Task,
        device: torch.device,
        arithmetic: Arithmetic,
        optimiser: NamedSGD,
        limit: float,
    ) -> None:
        self._module, self._task, self._device, self._arithmetic = module.train(), task, device, arithmetic
        self.optimiser, self._limit = optimiser, limit
        # A mask may hold infinities from the start.
        self._buffers = [buffer for buffer in module.buffers() if all_finite(buffer)]

    @torch.no_grad()
    def logits(self, step: Step) -> Tensor:
        """In eval mode, so that nothing changes."""
        return ForwardPass(self._module.eval(), step.activations.to(self._device), self._arithmetic).logits

    def learn(self, step: Step, screen: Screen, *, answers: bool = True) -> tuple[float, Tensor]:
        """The loss and its gradient. A step that is refused changes nothing."""
        statistics = [buffer.clone() for buffer in self._buffers]
        answers |= not self.optimiser.parameters  # A loss must have something to be differentiated for.
        try:
            forward = ForwardPass(self._module, step.activations.to(self._device), self._arithmetic, answers=answers)
            loss, gradient, weight_gradients = forward.differentiate(self._task, step.labels, self.optimiser.parameters)
            if not (nn.utils.get_total_norm(weight_gradients) <= self._limit and all_finite(*self._buffers)):
                raise too_large(OVERFLOW)
            screen(forward.logits.detach())
        except Refusal:
            for buffer, earlier in zip(self._buffers, statistics, strict=True):
                buffer.copy_(earlier)
            raise
        self.optimiser.add(weight_gradients)
        return loss.item(), gradient

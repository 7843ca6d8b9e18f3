"""The server-side layers: activations and labels in, the gradient out.

On a GPU the host waits twice in a step: to send the batch, and to fetch the gradient with all that is checked.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from itertools import batched

import torch
from grpc import StatusCode
from torch import Tensor, nn

from splitaudit_core.models.cutting.halves import DECOY
from splitaudit_core.models.cutting.split import SplitModel
from splitaudit_core.models.torch_internals import copy_each
from splitaudit_core.optim.sgd import NamedSGD
from splitaudit_core.runtime.compute import Compute, all_finite, peak
from splitaudit_core.runtime.devices import CPU, moved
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
        loss = task.losses(self.logits, labels).mean()
        gradient, *weight_gradients = torch.autograd.grad(
            loss, [self.activations, *weights], materialize_grads=True, retain_graph=not weights
        )
        return loss.detach(), gradient, weight_gradients


class FrozenLayers:
    """Answers in eval mode and float32, and never changes."""

    def __init__(self, module: nn.Module, task: Task, compute: Compute) -> None:
        self._module, self._task, self._compute = module.eval().requires_grad_(False), task, compute
        self._latest: tuple[Tensor, ForwardPass] | None = None  # With the activations as they came.

    def gradient(self, step: Step, screen: Screen = lambda logits: None) -> Tensor:
        forward, (labels,) = self._forward(step.activations, step.labels)
        loss, gradient, _ = forward.differentiate(self._task, labels)
        total, gradient, logits = moved([loss + _total([gradient]), gradient, forward.logits], CPU)
        if not total.isfinite():
            raise too_large(OVERFLOW)
        screen(logits)
        return gradient

    def log_probabilities(self, activations: Tensor) -> Tensor:
        if not all_finite(result := self._forward(activations)[0].logits.detach().log_softmax(1).cpu()):
            raise too_large(OVERFLOW)
        return result

    def _forward(self, sent: Tensor, *others: Tensor) -> tuple[ForwardPass, list[Tensor]]:
        """The pass, and `others` on its device. Steps that send one batch with label after label share a pass."""
        if (latest := self._latest) and latest[0].dtype == sent.dtype and latest[0].equal(sent):
            return latest[1], moved(others, self._compute.device)
        self._latest, earlier_state = None, self._compute.random_state()
        activations, *placed = moved([sent, *others], self._compute.device)
        forward = ForwardPass(self._module, activations, self._compute.fast_float32)
        if self._compute.random_state().equal(earlier_state):  # Else a user's layer is random in eval mode too.
            self._latest = sent, forward
        return forward, placed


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
            return _Learner(module, task, arithmetic, NamedSGD(module, settings), limit)

        model.part_from_decoy()  # Only a thief mixes the two.
        self._device, self._real = compute.device, learner(model.server, first.server)
        self._decoy = learner(model.decoy, first.decoy) if model.decoy and first.decoy else None
        self._learners = {prefix: each for prefix, each in (("", self._real), (f"{DECOY}.", self._decoy)) if each}
        self.losses: list[float] = []  # Of the real layers.
        self.silent = False  # The decoy has served its epochs. It is kept as it was, and every answer is zero.

    def gradient(self, step: Step, screen: Screen) -> Tensor:
        """The weights move at the next `update`. A step that is refused changes nothing."""
        if peak(step.activations) > MAX_ACTIVATION:
            raise too_large(f"activations over {MAX_ACTIVATION:g} could overflow the server's layers")
        for learner in self._learners.values():
            learner.save_buffers()
        answering = self._decoy or self._real
        try:
            trials = self._trials(*moved([step.activations, step.labels], self._device))
            if not answering.accepts(trials[answering]):
                raise too_large(OVERFLOW)
            screen(trials[answering].logits)
        except Refusal:
            for learner in self._learners.values():
                learner.restore_buffers()
            raise
        if self._decoy and not self.silent:
            self._decoy.optimiser.add(trials[self._decoy].weight_gradients)
        # Behind a decoy, even a refusal would say something of the real weights.
        if (real := trials.get(self._real)) and self._real.accepts(real):
            self._real.optimiser.add(real.weight_gradients)
            self.losses.append(float(real.figures[0]))
        else:
            self._real.restore_buffers()
        return torch.zeros_like(step.activations) if self._decoy and self.silent else trials[answering].gradient

    def _trials(self, activations: Tensor, labels: Tensor) -> dict["_Learner", "_Trial"]:
        if not (decoy := self._decoy):
            trials = {self._real: self._real.trial(activations, labels)}
        else:
            trials = {decoy: decoy.look(activations) if self.silent else decoy.trial(activations, labels)}
            with suppress(Refusal):
                trials[self._real] = self._real.trial(activations, labels, answers=False)
        fetched = moved([part for each in trials.values() for part in (each.figures, each.logits, each.gradient)], CPU)
        return {
            learner: replace(each, figures=figures, logits=logits, gradient=gradient)
            for (learner, each), (figures, logits, gradient) in zip(trials.items(), batched(fetched, 3), strict=True)
        }

    def update(self, learning_rate: float, decoy_rate: float) -> None:
        self._real.optimiser.update(learning_rate)
        if self._decoy:
            self._decoy.optimiser.update(decoy_rate)

    def velocity(self) -> Weights:
        learners = self._learners.items()
        return {prefix + name: value for prefix, each in learners for name, value in each.optimiser.velocity.items()}

    def load_velocity(self, velocity: Weights) -> None:
        for prefix, each in self._learners.items():
            each.optimiser.load({name: velocity[prefix + name] for name in each.optimiser.velocity})


@dataclass(frozen=True)
class _Trial:
    """A batch's pass through some layers, which have not yet learned from it."""

    figures: Tensor  # The loss, the norm of the weights' gradients, and a sum that is finite if all else is.
    logits: Tensor
    gradient: Tensor  # Empty if it is no answer.
    weight_gradients: Sequence[Tensor] = ()


class _Learner:
    def __init__(
        self, module: nn.Module, task: Task, arithmetic: Arithmetic, optimiser: NamedSGD, limit: float
    ) -> None:
        self._module, self._task, self._arithmetic = module.train(), task, arithmetic
        self.optimiser, self._limit = optimiser, limit
        # A mask may hold infinities from the start.
        self._buffers = [buffer for buffer in module.buffers() if all_finite(buffer)]
        self._saved = [buffer.detach().clone() for buffer in self._buffers]

    def save_buffers(self) -> None:
        copy_each(self._saved, self._buffers)

    def restore_buffers(self) -> None:
        copy_each(self._buffers, self._saved)

    @torch.no_grad()
    def look(self, activations: Tensor) -> _Trial:
        """In eval mode, so that nothing changes."""
        logits = ForwardPass(self._module.eval(), activations, self._arithmetic).logits
        return _Trial(logits.new_zeros(3), logits, activations[:0])

    def trial(self, activations: Tensor, labels: Tensor, *, answers: bool = True) -> _Trial:
        # A loss must have something to be differentiated for.
        forward = ForwardPass(
            self._module, activations, self._arithmetic, answers=answers or not self.optimiser.parameters
        )
        loss, gradient, weight_gradients = forward.differentiate(self._task, labels, self.optimiser.parameters)
        norm = nn.utils.get_total_norm(weight_gradients) if weight_gradients else torch.zeros_like(loss)
        figures = torch.stack([loss, norm, _total([gradient, *self._buffers])])
        return _Trial(figures, forward.logits, gradient if answers else gradient[:0], weight_gradients)

    def accepts(self, trial: _Trial) -> bool:
        loss, norm, total = trial.figures.tolist()
        return math.isfinite(loss + total) and norm <= self._limit


def _total(tensors: Sequence[Tensor]) -> Tensor:
    """The sum of their magnitudes."""
    return nn.utils.get_total_norm([each.detach().float() for each in tensors if each.is_floating_point()], 1)

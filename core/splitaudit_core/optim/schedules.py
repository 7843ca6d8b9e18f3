"""The learning-rate schedules, and the optimiser that both sides of the cut use."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from splitaudit_core.runtime.files import Weights
from splitaudit_core.settings import ScheduleShape, TrainingSettings

WARM_UP = 0.2
TRAINING_MILESTONES = (0.3, 0.6, 0.8)  # Epochs 60, 120 and 160 of the paper's 200.


def rate_factor(
    shape: ScheduleShape, step: int, steps: int, milestones: Sequence[float] = TRAINING_MILESTONES, decay: float = 0.2
) -> float:
    """The share of the peak learning rate to use at `step` of `steps`."""
    progress = (step + 0.5) / steps
    match shape:
        case "one-cycle":
            return min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))
        case "steps":
            return decay ** sum(progress >= milestone for milestone in milestones)
        case "constant":
            return 1.0


class MomentumSGD:
    """torch's fused SGD over explicit gradients, with its state by parameter name.

    torch.optim.SGD would import the compiler, which costs every client process two seconds.
    """

    def __init__(self, module: nn.Module, settings: TrainingSettings) -> None:
        named = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        self.parameters: list[Tensor] = list(named.values())
        self.velocity: Weights = {name: torch.zeros_like(parameter) for name, parameter in named.items()}
        self._settings = settings

    def load(self, velocity: Weights) -> None:
        for name, buffer in self.velocity.items():
            buffer.copy_(velocity[name])

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], learning_rate: float) -> None:
        if not self.parameters:
            return
        # The fused kernel walks raw memory, so a gradient must be laid out like its parameter.
        aligned = [
            gradient if gradient.stride() == parameter.stride() else torch.empty_like(parameter).copy_(gradient)
            for parameter, gradient in zip(self.parameters, gradients, strict=True)
        ]
        sgd(
            self.parameters,
            aligned,
            list(self.velocity.values()) if self._settings.momentum else [None] * len(aligned),
            fused=True,
            lr=learning_rate,
            momentum=self._settings.momentum,
            weight_decay=self._settings.weight_decay,
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )

"""The optimiser that both sides of the cut use, with its momentum by parameter name for checkpoints."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from splitaudit_core.runtime.files import Weights
from splitaudit_core.settings import TrainingSettings


class NamedSGD(torch.optim.SGD):
    def __init__(self, module: nn.Module, settings: TrainingSettings) -> None:
        named = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        self.parameters: list[Tensor] = list(named.values())  # None, if a user's model has frozen this half.
        groups = [{"params": self.parameters}]
        super().__init__(groups, momentum=settings.momentum, weight_decay=settings.weight_decay, fused=True)
        self.velocity: Weights = {name: torch.zeros_like(parameter) for name, parameter in named.items()}
        for name, parameter in named.items():
            self.state[parameter]["momentum_buffer"] = self.velocity[name]

    def load(self, velocity: Weights) -> None:
        for name, buffer in self.velocity.items():
            buffer.copy_(velocity[name])

    def add(self, gradients: Sequence[Tensor]) -> None:
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            total = gradient if parameter.grad is None else parameter.grad + gradient
            # The fused kernel walks raw memory, so a gradient must be laid out like its parameter.
            parameter.grad = total if total.stride() == parameter.stride() else torch.empty_like(parameter).copy_(total)

    def update(self, learning_rate: float) -> None:
        """Apply the gradients that were added since the last update, if any."""
        self.param_groups[0]["lr"] = learning_rate
        self.step()
        self.zero_grad()

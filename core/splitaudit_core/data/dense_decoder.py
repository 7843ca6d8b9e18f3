"""A decoder for activations or data that have no layout in space or time."""

import math
from collections.abc import Callable

from torch import Tensor, nn

from splitaudit_core.settings import Level

LEVELS = {"L0": (64, 1), "L1": (128, 1), "L2": (256, 1), "L3": (256, 3)}  # The width, and the residual units.


class DenseDecoder(nn.Module):
    def __init__(
        self,
        level: Level,
        activation_shape: tuple[int, ...],
        shape: tuple[int, ...],
        squash: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__()
        (width, units), inputs = LEVELS[level], math.prod(activation_shape)
        self._shape, self._squash = shape, squash
        self.entry = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(inputs), nn.Linear(inputs, width))
        self.units = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
            for _ in range(units)
        )
        self.exit = nn.Linear(width, math.prod(shape))

    def forward(self, activations: Tensor) -> Tensor:
        hidden = self.entry(activations.float())
        for unit in self.units:
            hidden = hidden + unit(hidden)
        return self._squash(self.exit(hidden).float().view(-1, *self._shape))

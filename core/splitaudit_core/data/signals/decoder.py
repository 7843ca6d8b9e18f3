"""A decoder for activations that still have an axis of time."""

import math

from torch import Tensor, nn
from torch.nn import functional as F

from splitaudit_core.data.signals.layout import in_layout
from splitaudit_core.settings import Level

LEVELS = {"L0": (32, 1), "L1": (32, 2), "L2": (64, 2), "L3": (64, 4)}  # Channels, and residual units.


class SignalDecoder(nn.Module):
    def __init__(
        self, level: Level, activation_shape: tuple[int, ...], shape: tuple[int, ...], *, time_first: bool
    ) -> None:
        super().__init__()
        (width, units), self._shape, self._length = LEVELS[level], shape, max(shape)
        self._time_first = time_first
        inputs, steps = activation_shape[::-1] if self._time_first else activation_shape
        stride = math.ceil(self._length / steps)
        self.entry = nn.Sequential(nn.BatchNorm1d(inputs), nn.ConvTranspose1d(inputs, width, stride, stride))
        self.units = nn.ModuleList(_unit(width, dilation=2**index) for index in range(units))
        self.exit = nn.Conv1d(width, math.prod(shape) // self._length, 5, padding=2)

    def forward(self, activations: Tensor) -> Tensor:
        hidden = self.entry((activations.mT if self._time_first else activations).float())
        if hidden.shape[2] != self._length:
            hidden = F.interpolate(hidden.float(), self._length, mode="linear")
        for unit in self.units:
            hidden = hidden + unit(hidden)
        return in_layout(self.exit(hidden).float(), self._shape)


def _unit(width: int, dilation: int) -> nn.Module:
    wide = nn.Conv1d(width, width, 5, padding=2 * dilation, dilation=dilation)
    return nn.Sequential(nn.BatchNorm1d(width), wide, nn.GELU(), nn.Conv1d(width, width, 1))

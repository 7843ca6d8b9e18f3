"""A small convolutional network, for signals."""

import math
from collections import OrderedDict

from torch import Tensor, nn

from splitaudit_core.data.signals.layout import channels_first

CONVOLUTIONS = ((32, 7), (64, 5), (64, 3))  # Channels and kernel size.
KEPT_STEPS, UNITS = 4, 64  # The last pool keeps a few steps, since when something happens often decides the class.


class ChannelsFirst(nn.Module):
    def forward(self, signals: Tensor) -> Tensor:
        return channels_first(signals)


def cnn1d(*, shape: tuple[int, ...], classes: int, width: float = 1.0) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict(layout=ChannelsFirst())
    channels, steps = math.prod(shape) // max(shape), max(shape)
    stride = max(2, round((steps / KEPT_STEPS) ** (1 / len(CONVOLUTIONS)) / 1.5))  # Long signals shrink faster.
    for index, (full, size) in enumerate(CONVOLUTIONS, start=1):
        layers[f"conv{index}"] = nn.Conv1d(channels, channels := max(1, round(full * width)), size, padding=size // 2)
        layers[f"norm{index}"] = nn.BatchNorm1d(channels)
        layers[f"relu{index}"] = nn.ReLU(inplace=True)
        if index < len(CONVOLUTIONS):
            layers[f"pool{index}"] = nn.MaxPool1d(stride, ceil_mode=True)
    layers.update(pool=nn.AdaptiveAvgPool1d(KEPT_STEPS), flatten=nn.Flatten())
    layers.update(fc1=nn.Linear(KEPT_STEPS * channels, units := max(1, round(UNITS * width))), fc_relu=nn.ReLU(True))
    layers["fc2"] = nn.Linear(units, classes)
    return nn.Sequential(layers)

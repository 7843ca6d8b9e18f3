"""A multilayer perceptron, for tables and features."""

import math
from collections import OrderedDict

from torch import nn

UNITS = (256, 128, 64)


def mlp(*, shape: tuple[int, ...], classes: int, width: float = 1.0) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten())
    inputs = math.prod(shape)
    for index, units in enumerate(UNITS, start=1):
        layers[f"fc{index}"] = nn.Linear(inputs, inputs := max(1, round(units * width)))
        layers[f"norm{index}"] = nn.BatchNorm1d(inputs)
        layers[f"relu{index}"] = nn.ReLU(inplace=True)
    layers[f"fc{len(UNITS) + 1}"] = nn.Linear(inputs, classes)
    return nn.Sequential(layers)

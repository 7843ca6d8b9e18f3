"""VGG-11 with BatchNorm, as in the extraction paper."""

from collections import OrderedDict
from typing import Literal

from torch import nn

Variant = Literal["same", "longer", "shorter", "wider", "thinner"]

CHANNELS = (64, 128, 256, 256, 512, 512, 512, 512)
POOLED_AFTER = (1, 2, 4, 6)
LAYERS = 11
EXTRA_LAYERS = {"longer": 1, "shorter": -1}
WIDENING = {"wider": 2, "thinner": 0.5}


def vgg11(
    *, channels: int = 3, classes: int = 10, width: float = 1.0, variant: Variant = "same", varied_layers: int = 0
) -> nn.Sequential:
    """The paper's network at 32x32. Its pools round up and the last is global, so any image size works.

    A `variant` changes only the last `varied_layers`, as an attacker who had to guess them might.
    """

    def outputs(index: int) -> int:
        factor = WIDENING.get(variant, 1) if index > LAYERS - varied_layers else 1
        return max(1, round(CHANNELS[min(index, len(CHANNELS)) - 1] * width * factor))

    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for index in range(1, len(CHANNELS) + 1):
        layers[f"conv{index}"] = nn.Conv2d(channels, channels := outputs(index), 3, padding=1)
        layers[f"norm{index}"] = nn.BatchNorm2d(channels)
        # Pooling commutes with ReLU, and going first leaves it a quarter of the work.
        if index in POOLED_AFTER:
            layers[f"pool{index}"] = nn.MaxPool2d(2, ceil_mode=True)
        layers[f"relu{index}"] = nn.ReLU(inplace=True)
    layers["pool8"] = nn.AdaptiveMaxPool2d(1)
    layers["flatten"] = nn.Flatten()
    hidden = 2 + EXTRA_LAYERS.get(variant, 0)
    for index in range(1, hidden + 1):
        layers[f"dropout{index}"] = nn.Dropout()
        layers[f"fc{index}"] = nn.Linear(channels, channels := outputs(len(CHANNELS) + index))
        layers[f"fc_relu{index}"] = nn.ReLU(inplace=True)
    layers[f"fc{hidden + 1}"] = nn.Linear(channels, classes)
    return nn.Sequential(layers)

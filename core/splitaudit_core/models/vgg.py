"""VGG-11 with BatchNorm, as in the extraction paper."""

from collections import OrderedDict

from torch import nn

CHANNELS = (64, 128, 256, 256, 512, 512, 512, 512)
POOLED_AFTER = (1, 2, 4, 6)


def vgg11(*, channels: int = 3, classes: int = 10, width: float = 1.0) -> nn.Sequential:
    """The paper's network at 32x32. Its pools round up and the last is global, so any image size works."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for index, full_width in enumerate(CHANNELS, start=1):
        inputs, channels = channels, max(1, round(full_width * width))
        layers[f"conv{index}"] = nn.Conv2d(inputs, channels, 3, padding=1)
        layers[f"norm{index}"] = nn.BatchNorm2d(channels)
        # Pooling commutes with ReLU, and going first leaves it a quarter of the work.
        if index in POOLED_AFTER:
            layers[f"pool{index}"] = nn.MaxPool2d(2, ceil_mode=True)
        layers[f"relu{index}"] = nn.ReLU(inplace=True)
    layers["pool8"] = nn.AdaptiveMaxPool2d(1)
    layers["flatten"] = nn.Flatten()
    for index in (1, 2):
        layers[f"dropout{index}"] = nn.Dropout()
        layers[f"fc{index}"] = nn.Linear(channels, channels)
        layers[f"fc_relu{index}"] = nn.ReLU(inplace=True)
    layers["fc3"] = nn.Linear(channels, classes)
    return nn.Sequential(layers)

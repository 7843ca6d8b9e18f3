"""The extraction paper's MobileNetV2, for small images."""

from collections import OrderedDict

from torch import Tensor, nn

# Expansion, channels, blocks and the first block's stride.
STAGES = ((1, 16, 1, 1), (6, 24, 2, 1), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))
STEM, HEAD = 32, 1280


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int) -> None:
        super().__init__()
        hidden = inputs * expansion
        self.expand = _convolution(inputs, hidden)
        self.depthwise = _convolution(hidden, hidden, size=3, stride=stride, groups=hidden)
        self.project = _convolution(hidden, outputs)
        self.relu = nn.ReLU(inplace=True)
        self.shortcut = None if stride > 1 else nn.Identity() if inputs == outputs else _convolution(inputs, outputs)

    def forward(self, maps: Tensor) -> Tensor:
        result = self.project(self.relu(self.depthwise(self.relu(self.expand(maps)))))
        return result if self.shortcut is None else result + self.shortcut(maps)


def mobilenet_v2(*, channels: int = 3, classes: int = 10, width: float = 1.0) -> nn.Sequential:
    def scaled(full: int) -> int:
        return max(1, round(full * width))

    layers: OrderedDict[str, nn.Module] = OrderedDict(stem=_convolution(channels, channels := scaled(STEM), size=3))
    for expansion, full, blocks, stride in STAGES:
        for index in range(blocks):
            block = InvertedResidual(channels, channels := scaled(full), expansion, 1 if index else stride)
            layers[f"block{len(layers)}"] = block
    layers["head"] = _convolution(channels, scaled(HEAD))
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(scaled(HEAD), classes))
    return nn.Sequential(layers)


def _convolution(inputs: int, outputs: int, *, size: int = 1, stride: int = 1, groups: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(OrderedDict(conv=convolution, norm=nn.BatchNorm2d(outputs)))

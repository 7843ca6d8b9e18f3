"""The extraction paper's ResNets, for small images."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, *, projection: bool) -> None:
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.norm2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1 and projection:
            self.shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))
        elif stride > 1:
            self.shortcut = PaddedShortcut(outputs - inputs)

    def forward(self, maps: Tensor) -> Tensor:
        return self.relu(self.norm2(self.conv2(self.relu(self.norm1(self.conv1(maps))))) + self.shortcut(maps))


class PaddedShortcut(nn.Module):
    def __init__(self, new_channels: int) -> None:
        super().__init__()
        self._padding = (0, 0, 0, 0, new_channels // 2, new_channels - new_channels // 2)

    def forward(self, maps: Tensor) -> Tensor:
        return F.pad(maps[:, :, ::2, ::2], self._padding)


def resnet(
    stages: Sequence[int], blocks: int, *, projection: bool, channels: int = 3, classes: int = 10, width: float = 1.0
) -> nn.Sequential:
    """`stages` gives the channels of each stage, which has this many `blocks`."""
    widths = [max(1, round(each * width)) for each in stages]
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv=nn.Conv2d(channels, widths[0], 3, padding=1, bias=False),
        norm=nn.BatchNorm2d(widths[0]),
        relu=nn.ReLU(True),
    )
    for index in range(len(stages) * blocks):
        inputs, outputs = widths[max(0, index - 1) // blocks], widths[index // blocks]
        stride = 2 if index and index % blocks == 0 else 1
        layers[f"block{index + 1}"] = BasicBlock(inputs, outputs, stride, projection=projection)
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(widths[-1], classes))
    return nn.Sequential(layers)

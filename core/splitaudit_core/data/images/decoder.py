"""ResSFL's decoders L0 to L3, for activations and images of any shape."""

import math

from torch import Tensor, nn
from torch.nn import functional as F

from splitaudit_core.data.modality import has_channels_last
from splitaudit_core.settings import Level

LEVELS = {"L0": (16, 0), "L1": (16, 0), "L2": (32, 2), "L3": (64, 4)}  # Channels, and units in the middle.
MIN_STAGES = 2
FLAT_SIDE = 4


class Decoder(nn.Module):
    """Activations in, pixels in [0, 1] out."""

    def __init__(self, level: Level, activation_shape: tuple[int, ...], image_shape: tuple[int, int, int]) -> None:
        super().__init__()
        (width, middle), unit = LEVELS[level], _plain_unit if level == "L0" else ResidualUnit
        self._size = image_shape[1:]
        self.maps = _Maps(activation_shape, width)
        channels, *size = self.maps.shape
        doublings = max(0, math.ceil(math.log2(max(full / own for full, own in zip(self._size, size, strict=True)))))
        units = [unit(channels, width), *(unit(width, width) for _ in range(middle + max(0, MIN_STAGES - doublings)))]
        units += [_doubling(width) for _ in range(doublings)]
        self.units = nn.Sequential(*(layer for each in units for layer in (each, nn.ReLU(inplace=True))))
        self.exit = unit(width, image_shape[0])

    def forward(self, activations: Tensor) -> Tensor:
        pixels = self.exit(self.units(self.maps(activations.float()))).float().sigmoid()
        return pixels if pixels.shape[2:] == self._size else F.interpolate(pixels, self._size, mode="bilinear")


class ResidualUnit(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), nn.Conv2d(inputs, outputs, 3, padding=1)),
            *(nn.BatchNorm2d(outputs), nn.ReLU(inplace=True), nn.Conv2d(outputs, outputs, 3, padding=1)),
        )
        self.shortcut = nn.Identity() if inputs == outputs else _plain_unit(inputs, outputs, size=1)

    def forward(self, maps: Tensor) -> Tensor:
        return self.body(maps) + self.shortcut(maps)


class _Maps(nn.Module):
    """Any activations as channels x height x width."""

    def __init__(self, shape: tuple[int, ...], width: int) -> None:
        super().__init__()
        self._side = side = math.isqrt(shape[0])
        self._tokens = len(shape) == 2 and side > 1 and shape[0] - side**2 <= 2  # A transformer's, class tokens first.
        self._channels_last = has_channels_last(shape)
        self.spread: nn.Module | None = None
        if self._tokens:
            self.shape: tuple[int, ...] = (shape[1], side, side)
        elif len(shape) == 3:
            self.shape = (shape[2], *shape[:2]) if self._channels_last else shape
        else:
            self.shape = (width, FLAT_SIDE, FLAT_SIDE)
            self.spread = nn.Linear(math.prod(shape), math.prod(self.shape))

    def forward(self, activations: Tensor) -> Tensor:
        if self.spread is not None:
            return self.spread(activations.flatten(1)).view(-1, *self.shape)
        if self._tokens:
            return activations[:, -(self._side**2) :].mT.reshape(-1, *self.shape)
        return activations.movedim(-1, 1) if self._channels_last else activations


def _plain_unit(inputs: int, outputs: int, size: int = 3) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, padding=size // 2), nn.BatchNorm2d(outputs))


def _doubling(width: int) -> nn.Module:
    return nn.Sequential(nn.ConvTranspose2d(width, width, 3, 2, padding=1, output_padding=1), nn.BatchNorm2d(width))

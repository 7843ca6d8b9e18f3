"""Procedural images with the statistics of photographs: a textured object before a softer background.

Nothing here is learned from data. Values have roughly zero mean and unit variance.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

PATCHES = 20
CONTRAST = 1.3
# Brightness varies most in photographs, then orange against blue, and green against magenta hardly at all.
COLOUR_AXES = torch.tensor([[1.0, 1.0, 1.0], [0.45, 0.0, -0.55], [-0.12, 0.16, -0.08]])


def random_scenes(count: int, shape: tuple[int, int, int], generator: torch.Generator, device: torch.device) -> Tensor:
    painter = Painter(count, shape, generator, device)
    figure = painter.warp(painter.patches()) + 0.5 * painter.uniform() * painter.clouds()
    ground = painter.colour() + 0.7 * painter.bands() + 0.5 * painter.uniform() * painter.clouds()
    ground = ground.lerp(figure.roll(1, 0), painter.uniform() ** 3)
    return (CONTRAST * ground.lerp(figure, painter.silhouette())).contiguous()


class Painter:
    """Random layers for a batch of images. The host draws the numbers, so a seed gives one scene on any device."""

    def __init__(
        self, count: int, shape: tuple[int, int, int], generator: torch.Generator, device: torch.device
    ) -> None:
        self._count, self._generator, self._device = count, generator, device
        self._channels, self._size = shape[0], shape[1:]
        down, self._across = (torch.linspace(-1, 1, side, device=device) for side in self._size)
        self._down, self._colour_axes = down[:, None], COLOUR_AXES.to(device)
        self._saturation = 1.5 * self.uniform()

    def uniform(self) -> Tensor:
        return torch.rand(self._count, 1, 1, 1, generator=self._generator).to(self._device, non_blocking=True)

    def normal(self, depth: int = 1, height: int = 1, width: int = 1) -> Tensor:
        draws = torch.randn(self._count, depth, height, width, generator=self._generator)
        return draws.to(self._device, non_blocking=True)

    def colour(self, height: int = 1, width: int = 1, saturation: float = 1.0) -> Tensor:
        if self._channels != 3:
            return 0.7 * self.normal(self._channels, height, width)
        amounts = self.normal(3, height, width)
        amounts[:, 1:] *= saturation * self._saturation
        return 0.7 * torch.einsum("nahw,ac->nchw", amounts, self._colour_axes)

    def bands(self) -> Tensor:
        """Smooth, and changing more from top to bottom than from side to side."""
        return F.interpolate(self.colour(5, 2), self._size, mode="bicubic")

    def clouds(self) -> Tensor:
        """Noise whose amplitude falls with frequency."""
        height, width = self._size
        frequency = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.rfftfreq(width)).to(self._device)
        spectrum = torch.fft.rfft2(self.colour(height, width, saturation=0.5))
        noise = torch.fft.irfft2(
            spectrum / frequency.clamp(min=1 / max(self._size)) ** (1 + self.uniform()), self._size
        )
        return noise / noise.square().mean((1, 2, 3), keepdim=True).sqrt()

    def patches(self) -> Tensor:
        """Overlapping ellipses and boxes, large ones first. In some images they are all nearly level."""
        base, contrast, disorder = 0.6 * self.colour(), 0.6 + self.uniform(), self.uniform() ** 0.5
        images = base.expand(-1, -1, *self._size).clone()
        for index in range(PATCHES):
            size = 0.12 ** (index / PATCHES)
            cover = self._blob(size, spread=0.45, tilt=math.pi * disorder, softness=1 + 3 * self.uniform() ** 2)
            images.lerp_(base + contrast * self.colour(saturation=0.5), cover)
        return images

    def silhouette(self) -> Tensor:
        """A body near the centre, with smaller parts."""
        parts = [self._blob(size, spread=spread, tilt=2.0) for size, spread in ((1.1, 0.1), (0.7, 0.3), (0.5, 0.4))]
        return self.warp(torch.stack(parts).amax(0))

    def warp(self, images: Tensor) -> Tensor:
        shift = 0.12 * self.uniform() * F.interpolate(self.normal(2, 6, 6), self._size, mode="bicubic")
        return self.resample(images, self._across + shift[:, :1], self._down + shift[:, 1:])

    def reframe(self, images: Tensor) -> Tensor:
        """Each at another scale, angle and position, and half of them mirrored."""
        angle, zoom, mirror = 0.15 * self.normal(), (0.15 * self.normal()).exp(), self.normal().sign()
        across = mirror * (self._across * angle.cos() - self._down * angle.sin()) * zoom + 0.12 * self.normal()
        down = (self._across * angle.sin() + self._down * angle.cos()) * zoom + 0.12 * self.normal()
        return self.resample(images, across, down)

    @staticmethod
    def resample(images: Tensor, across: Tensor, down: Tensor) -> Tensor:
        grid = torch.stack([across[:, 0], down[:, 0]], dim=-1)
        return F.grid_sample(images, grid, mode="bicubic", padding_mode="reflection", align_corners=True)

    def _blob(self, size: float, *, spread: float, tilt: Tensor | float, softness: Tensor | float = 1.0) -> Tensor:
        angle = tilt * (self.uniform() - 0.5)
        x, y = self._across - spread * self.normal(), self._down - spread * self.normal()
        radii = size * (0.4 + 0.7 * self.uniform()), size * (0.1 + 0.6 * self.uniform())
        along, athwart = (x * angle.cos() + y * angle.sin()).abs(), (y * angle.cos() - x * angle.sin()).abs()
        along, athwart = along / radii[0], athwart / radii[1]
        distance = torch.hypot(along, athwart).lerp(torch.maximum(along, athwart), self.uniform().round())
        return ((1 - distance) * radii[1] * min(self._size) / 2 / softness + 0.5).clamp(0, 1)

"""Procedural images, for an attacker who holds no data."""

import math

import torch
from torch import Tensor

ELLIPSES = 24


def random_shapes(count: int, shape: tuple[int, int, int], generator: torch.Generator, device: torch.device) -> Tensor:
    """Overlapping ellipses, large ones first, in colours that are mostly muted as in photographs. Returns uint8."""
    channels, height, width = shape
    down, across = torch.linspace(0, 1, height, device=device)[:, None], torch.linspace(0, 1, width, device=device)

    def uniform(depth: int = 1) -> Tensor:
        return torch.rand(count, depth, 1, 1, generator=generator).to(device, non_blocking=True)

    tint, saturation = uniform(channels) - 0.5, 0.6 * uniform()
    brightness, contrast = 0.25 + 0.5 * uniform(), 0.4 + 0.7 * uniform()

    def colour() -> Tensor:
        return brightness + contrast * (uniform() - 0.5) + saturation * (uniform(channels) - 0.5 + 0.5 * tint)

    images = torch.lerp(colour(), colour(), down).expand(count, *shape).clone()
    for index in range(ELLIPSES):
        size = 0.5 * 0.2 ** (index / ELLIPSES)
        angle, x, y = math.pi * uniform(), across - uniform(), down - uniform()
        along = (x * angle.cos() + y * angle.sin()) / (size * (0.3 + uniform()))
        athwart = (y * angle.cos() - x * angle.sin()) / (size * (0.1 + 0.7 * uniform()))
        cover = ((1 - torch.hypot(along, athwart)) * size * min(height, width) / 2).clamp(0, 1)
        images.lerp_(colour(), cover)
    return (images.clamp(0, 1) * 255).round().byte()

"""From pixels, in memory or on disk, to a batch of model inputs."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

from splitaudit_core.data.images.reading.files import ImageFiles

if TYPE_CHECKING:
    from splitaudit_core.data.images.format import ImageFormat

MAX_ROTATION = math.radians(15)
RESAMPLED_VALUES = 2**22  # At a time, since they become floats.

Pixels = Tensor | ImageFiles  # rows x channels x height x width: uint8, or float32 in [0, 1]


def loaded(pixels: Pixels) -> Tensor:
    return pixels if isinstance(pixels, Tensor) else conform(pixels.decode(), pixels.image_shape)


def unit_range(pixels: Pixels) -> Tensor:
    pixels = loaded(pixels)
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels


def normalise(pixels: Pixels, image_format: "ImageFormat") -> Tensor:
    mean, std = _statistics(image_format.mean, image_format.std, pixels.device)
    return (unit_range(pixels) - mean) / std


def denormalise(inputs: Tensor, image_format: "ImageFormat") -> Tensor:
    """Model inputs as pixels in [0, 1]."""
    mean, std = _statistics(image_format.mean, image_format.std, inputs.device)
    return (inputs * std + mean).clamp(0, 1)


def _statistics(mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor((mean, std))[..., None, None].to(device, non_blocking=True)


def augment(pixels: Pixels, image_format: "ImageFormat", generator: torch.Generator) -> Tensor:
    """Model inputs from randomly shifted, mirrored and rotated pixels, with one draw for each image."""
    pixels = loaded(pixels)
    rows, channels, height, width = pixels.shape
    kinds = image_format.augment
    draws = torch.rand(4, rows, 1, generator=generator).to(pixels.device, non_blocking=True)
    margin = min(height, width) // 8 if "crop" in kinds else 0
    top, left = (draws[:2] * (2 * margin + 1)).long()
    down, across = torch.arange(height, device=pixels.device), torch.arange(width, device=pixels.device)
    if "flip" in kinds:
        across = torch.where(draws[2] < 0.5, across, across.flip(0))
    padded = F.pad(pixels, (margin,) * 4)
    positions = (top + down)[:, :, None] * padded.shape[-1] + (left + across)[:, None, :]
    pixels = padded.flatten(2).gather(2, positions.view(rows, 1, -1).expand(-1, channels, -1)).view(pixels.shape)
    if "rotate" in kinds:
        pixels = _rotate(unit_range(pixels), (2 * draws[3, :, 0] - 1) * MAX_ROTATION)
    return normalise(pixels, image_format)


def _rotate(images: Tensor, angles: Tensor) -> Tensor:
    cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
    aspect = images.shape[2] / images.shape[3]
    matrices = torch.stack([cos, -sin * aspect, zero, sin / aspect, cos, zero], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)


def conform(pixels: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Pixels at another size or number of channels."""
    channels, *size = shape
    if pixels.shape[1:] == shape:
        return pixels
    parts = []
    for part in pixels.split(max(1, RESAMPLED_VALUES // max(math.prod(shape), math.prod(pixels.shape[1:])))):
        images = unit_range(part)
        if images.shape[1] != channels:
            images = images[:, :3].mean(1, keepdim=True) if channels == 1 else images[:, :3]
            images = images[:, torch.arange(channels) % images.shape[1]]
        images = F.interpolate(images, size, mode="bilinear", antialias=True).clamp(0, 1)
        parts.append((images * 255).round().byte() if pixels.dtype == torch.uint8 else images)
    return torch.cat(parts)

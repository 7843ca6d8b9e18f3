"""Images on the device or on disk, and their way from pixels to a batch of model inputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from splitaudit_core.data.images.reading.files import ImageFiles
from splitaudit_core.runtime.files import read_tensors, write_tensors
from splitaudit_core.runtime.memory import require_memory
from splitaudit_core.settings import ImageFormat

MAX_ROTATION = math.radians(15)
SURVEYED_FILES, SURVEY_PIXELS = 2048, 2**20
RESAMPLED_VALUES = 2**22  # At a time, since they become floats.
HELD_COPIES = 3  # The images, the shares made of them, and the bytes of those as they are written.

Pixels = Tensor | ImageFiles  # rows x channels x height x width: uint8, or float32 in [0, 1]


@dataclass(frozen=True)
class ImageSet:
    pixels: Pixels
    labels: Tensor  # rows, int64

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> "ImageSet":
        return ImageSet(self.pixels[rows], self.labels[rows])

    @classmethod
    def read(cls, path: Path, device: torch.device) -> Self:
        stored = read_tensors(path)
        labels = stored.pop("labels").to(device)
        return cls(_from_tensors(stored).to(device), labels)

    def write(self, path: Path) -> None:
        write_tensors(path, _as_tensors(self.pixels) | {"labels": self.labels})


def read_pixels(path: Path, device: torch.device) -> Pixels:
    return _from_tensors(read_tensors(path)).to(device)


def write_pixels(path: Path, pixels: Pixels) -> None:
    write_tensors(path, _as_tensors(pixels))


def _from_tensors(stored: dict[str, Tensor]) -> Pixels:
    return stored["pixels"] if "pixels" in stored else ImageFiles.from_tensors(**stored)


def _as_tensors(pixels: Pixels) -> dict[str, Tensor]:
    return {"pixels": pixels} if isinstance(pixels, Tensor) else pixels.as_tensors()


def loaded(pixels: Pixels) -> Tensor:
    return pixels if isinstance(pixels, Tensor) else conform(pixels.decode(), pixels.image_shape)


def joined(first: Pixels, second: Pixels) -> Pixels:
    if isinstance(first, ImageFiles) and isinstance(second, ImageFiles):
        paths, depths = np.concatenate([first.paths, second.paths]), np.concatenate([first.depths, second.depths])
        return replace(first, paths=paths, depths=depths)
    require_room((len(first) + len(second), *first.shape[1:]), torch.float32.itemsize)
    return torch.cat([unit_range(first), unit_range(second)])


def survey(pixels: Pixels) -> Iterator[Tensor]:
    """Batches in [0, 1] to take an average over: all that are in memory, or an even sample of files."""
    if isinstance(pixels, ImageFiles):
        pixels = pixels[:: -(-len(pixels) // SURVEYED_FILES)]
    rows = max(1, SURVEY_PIXELS // math.prod(pixels.shape[1:]))
    for start in range(0, len(pixels), rows):
        yield unit_range(pixels[start : start + rows])


def unit_range(pixels: Pixels) -> Tensor:
    pixels = loaded(pixels)
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels


def normalise(pixels: Pixels, image_format: ImageFormat) -> Tensor:
    mean, std = torch.tensor((image_format.mean, image_format.std), device=pixels.device)[..., None, None]
    return (unit_range(pixels) - mean) / std


def denormalise(inputs: Tensor, image_format: ImageFormat) -> Tensor:
    """Model inputs as pixels in [0, 1]."""
    mean, std = torch.tensor((image_format.mean, image_format.std), device=inputs.device)[..., None, None]
    return (inputs * std + mean).clamp(0, 1)


def augment(pixels: Pixels, image_format: ImageFormat, generator: torch.Generator) -> Tensor:
    """Model inputs from randomly shifted, mirrored and rotated pixels, with one draw for each image."""
    pixels = loaded(pixels)
    rows, channels, height, width = pixels.shape
    kinds = image_format.augment
    draws = torch.rand(4, rows, 1, generator=generator).to(pixels.device)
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


def reshaped(pixels: Pixels, shape: tuple[int, ...]) -> Pixels:
    """`conform`, which for files waits until they are read."""
    if isinstance(pixels, ImageFiles):
        return replace(pixels, image_shape=tuple(shape))
    if pixels.shape[1:] != shape:
        require_room((len(pixels), *shape), pixels.element_size())
    return conform(pixels, shape)


def require_room(shape: tuple[int, ...], value_bytes: int = 1) -> None:
    """Refuse a set of images that this machine cannot hold."""
    rows, *image_shape = shape
    require_memory(
        HELD_COPIES * math.prod(shape) * value_bytes,
        f"{rows:,} images of {'x'.join(map(str, image_shape))}",
        "lower data.size, use fewer images, or keep them in a folder and set data.stream = true",
    )


def shuffled_rows(rows: int, count: int, generator: torch.Generator) -> Tensor:
    """`count` row numbers, none used again before all have been used."""
    return torch.cat([torch.randperm(rows, generator=generator) for _ in range(max(1, -(-count // rows)))])[:count]

"""Images that stay on disk until a batch needs them."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from splitaudit_core.errors import InputError

CPU = torch.device("cpu")
FILES_PER_TASK = 16
THREADED_SIDE = 64  # Pillow frees the interpreter while it decodes, which pays only on larger images.


@dataclass(frozen=True, eq=False)
class ImageFiles:
    """It is indexed like a tensor of pixels, and reads nothing until `decode`."""

    paths: NDArray[np.bytes_]
    image_shape: tuple[int, ...]
    device: torch.device = CPU

    @classmethod
    def of(cls, paths: Sequence[str], size: tuple[int, int]) -> Self:
        return cls(np.array([os.fsencode(path) for path in paths]), (3, *size))

    @classmethod
    def from_tensors(cls, paths: Tensor, image_shape: Tensor) -> Self:
        return cls(paths.numpy().view(f"S{paths.shape[1]}")[:, 0], tuple(image_shape.tolist()))

    def as_tensors(self) -> dict[str, Tensor]:
        paths = torch.from_numpy(self.paths.copy().view(np.uint8)).view(len(self), -1)
        return {"paths": paths, "image_shape": torch.tensor(self.image_shape)}

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.image_shape

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, paths=self.paths[rows.cpu().numpy() if isinstance(rows, Tensor) else rows])

    def to(self, device: torch.device) -> Self:
        return replace(self, device=device)

    def fingerprints(self) -> Iterator[bytes]:
        """What shows that a file has changed, without reading it."""
        for path in self.paths:
            status = Path(os.fsdecode(path)).stat()
            yield b"%b %d %d" % (path, status.st_size, status.st_mtime_ns)

    def decode(self) -> Tensor:
        """RGB bytes, cropped to the middle and scaled."""
        _, height, width = self.image_shape
        pixels = np.empty((len(self), 3, height, width), np.uint8)

        def fill(start: int) -> None:
            for row, path in enumerate(self.paths[start : start + FILES_PER_TASK], start):
                with opened(os.fsdecode(path)) as image:
                    upright = _upright_rgb(image)
                    fitted = ImageOps.fit(upright, (width, height), Image.Resampling.BILINEAR)
                pixels[row] = np.asarray(fitted).transpose(2, 0, 1)

        with ThreadPoolExecutor(None if min(height, width) > THREADED_SIDE else 1) as threads:
            list(threads.map(fill, range(0, len(self), FILES_PER_TASK)))
        return torch.from_numpy(pixels).to(self.device)


def _upright_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise ValueError("its pixels are 32-bit numbers of no known range: save it with 8 or 16 bits")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits instead of scaling them.
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from None

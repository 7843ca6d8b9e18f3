"""Images that stay on disk until a batch needs them."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import joblib
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from splitaudit_core.data.images.reading.bit_depth import Levels, bit_depth
from splitaudit_core.data.images.reading.decoding import NO_WIDE_FILES, UNRECORDED, read_rgb, wide_levels

CPU = torch.device("cpu")
FILES_PER_TASK, FILES_PER_SURVEY = 16, 256
NEVER_WIDE = (".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".webp")
THREADED_SIDE = 64  # Pillow frees the interpreter while it decodes, which pays only on larger images.


@dataclass(frozen=True, eq=False)
class ImageFiles:
    """It is indexed like a tensor of pixels, and reads nothing until `decode`."""

    paths: NDArray[np.bytes_]
    depths: NDArray[np.int8]  # That of each file's data set. An attacker joins files of two sets.
    image_shape: tuple[int, ...]
    device: torch.device = CPU

    @classmethod
    def of(cls, paths: Sequence[str], size: tuple[int, int], depth: int) -> Self:
        return cls(np.array([os.fsencode(path) for path in paths]), np.full(len(paths), depth, np.int8), (3, *size))

    @classmethod
    def from_tensors(cls, paths: Tensor, image_shape: Tensor, depths: Tensor | None = None) -> Self:
        recorded = np.full(len(paths), UNRECORDED, np.int8) if depths is None else depths.numpy()
        return cls(paths.numpy().view(f"S{paths.shape[1]}")[:, 0], recorded, tuple(image_shape.tolist()))

    def as_tensors(self) -> dict[str, Tensor]:
        paths = torch.from_numpy(self.paths.copy().view(np.uint8)).view(len(self), -1)
        return {"paths": paths, "depths": torch.tensor(self.depths), "image_shape": torch.tensor(self.image_shape)}

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.image_shape

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        index = rows.cpu().numpy() if isinstance(rows, Tensor) else rows
        return replace(self, paths=self.paths[index], depths=self.depths[index])

    def to(self, device: torch.device) -> Self:
        return replace(self, device=device)

    def fingerprints(self) -> Iterator[bytes]:
        """What shows that a file has changed, without reading it."""
        for path, depth in zip(self.paths, self.depths, strict=True):
            status = Path(os.fsdecode(path)).stat()
            yield b"%b %d %d" % (path, status.st_size, status.st_mtime_ns)
            if depth != NO_WIDE_FILES:
                yield b" %d bits" % depth

    def decode(self) -> Tensor:
        """RGB bytes, cropped to the middle and scaled."""
        _, height, width = self.image_shape
        pixels = np.empty((len(self), 3, height, width), np.uint8)

        def fill(start: int) -> None:
            for row, path in enumerate(self.paths[start : start + FILES_PER_TASK], start):
                upright = read_rgb(os.fsdecode(path), int(self.depths[row]))
                fitted = ImageOps.fit(upright, (width, height), Image.Resampling.BILINEAR)
                pixels[row] = np.asarray(fitted).transpose(2, 0, 1)

        with ThreadPoolExecutor(None if min(height, width) > THREADED_SIDE else 1) as threads:
            list(threads.map(fill, range(0, len(self), FILES_PER_TASK)))
        return torch.from_numpy(pixels).to(self.device)


def depth_of_files(paths: Sequence[str]) -> int:
    """The bits that a data set's 16-bit files use. All of them are read, since any one may be the brightest."""
    paths = [path for path in paths if not path.lower().endswith(NEVER_WIDE)]

    def survey(start: int) -> list[Levels]:
        return list(filter(None, map(wide_levels, paths[start : start + FILES_PER_SURVEY])))

    with ThreadPoolExecutor(joblib.cpu_count()) as threads:
        found = [each for levels in threads.map(survey, range(0, len(paths), FILES_PER_SURVEY)) for each in levels]
    return bit_depth(found) if found else NO_WIDE_FILES

"""Rows of data as a party's folder keeps them, with or without labels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from splitaudit_core.data.images.pixels import loaded, unit_range
from splitaudit_core.data.images.reading.files import ImageFiles
from splitaudit_core.runtime.files import read_tensors, write_tensors
from splitaudit_core.runtime.memory import require_memory

KEY = "pixels"  # In the files of format 1, whatever the kind of data.
SAMPLED_FILES, BATCH_VALUES = 2048, 2**20
HELD_COPIES = 3  # The rows, the shares made of them, and the bytes of those as they are written.

Stored = Tensor | ImageFiles  # Images are uint8, or float32 in [0, 1], or stay on disk. Other kinds are float32.


@dataclass(frozen=True)
class LabelledSet:
    data: Stored
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> "LabelledSet":
        return LabelledSet(self.data[rows], self.labels[rows])

    @property
    def pixels(self) -> Stored:
        """What `normalise` takes, in an attack that is written for images."""
        return self.data

    @classmethod
    def read(cls, path: Path, device: torch.device) -> Self:
        tensors = read_tensors(path)
        labels = tensors.pop("labels").to(device)
        return cls(_from_tensors(tensors).to(device), labels)

    def write(self, path: Path) -> None:
        write_tensors(path, _as_tensors(self.data) | {"labels": self.labels})


def read_stored(path: Path, device: torch.device) -> Stored:
    return _from_tensors(read_tensors(path)).to(device)


def write_stored(path: Path, data: Stored) -> None:
    write_tensors(path, _as_tensors(data))


def _from_tensors(tensors: dict[str, Tensor]) -> Stored:
    return tensors[KEY] if KEY in tensors else ImageFiles.from_tensors(**tensors)


def _as_tensors(data: Stored) -> dict[str, Tensor]:
    return {KEY: data} if isinstance(data, Tensor) else data.as_tensors()


def joined(first: Stored, second: Stored) -> Stored:
    if isinstance(first, ImageFiles) and isinstance(second, ImageFiles):
        paths, depths = np.concatenate([first.paths, second.paths]), np.concatenate([first.depths, second.depths])
        return replace(first, paths=paths, depths=depths)
    require_room((len(first) + len(second), *first.shape[1:]), torch.float32.itemsize)
    return torch.cat([unit_range(first), unit_range(second)])


def batches_of(data: Stored) -> Iterator[Tensor]:
    """All rows that are in memory, or an even sample of files."""
    if isinstance(data, ImageFiles):
        data = data[:: -(-len(data) // SAMPLED_FILES)]
    rows = max(1, BATCH_VALUES // max(1, math.prod(data.shape[1:])))
    for start in range(0, len(data), rows):
        yield loaded(data[start : start + rows])


def require_room(shape: tuple[int, ...], value_bytes: int = 1) -> None:
    """Refuse rows that this machine cannot hold."""
    rows, *each = shape
    noun, remedy = "rows", "use fewer or smaller rows"
    if len(each) == 3:
        noun, remedy = (
            "images",
            "lower data.size, use fewer images, or keep them in a folder and set data.stream = true",
        )
    require_memory(
        HELD_COPIES * math.prod(shape) * value_bytes, f"{rows:,} {noun} of {'x'.join(map(str, each))}", remedy
    )


def shuffled_rows(rows: int, count: int, generator: torch.Generator) -> Tensor:
    """`count` row numbers, none used again before all have been used."""
    return torch.cat([torch.randperm(rows, generator=generator) for _ in range(max(1, -(-count // rows)))])[:count]


def choose_rows(chosen: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """The rows of `first` where `chosen`, and else those of `second`."""
    return torch.where(chosen.view(-1, *[1] * (first.dim() - 1)), first, second)

"""Data sets by name or by path."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from splitaudit_core.data.images.pixels import ImageSet, Pixels, loaded, require_room, reshaped, survey
from splitaudit_core.data.images.reading.arrays import number_classes, to_label_column, to_pixels
from splitaudit_core.data.images.reading.files import ImageFiles
from splitaudit_core.data.images.reading.folders import ClassOrder, read_folder
from splitaudit_core.data.images.reading.named import NAMED, PAPER_SHAPE
from splitaudit_core.data.npz import read_arrays
from splitaudit_core.errors import InputError, memory_errors_as
from splitaudit_core.runtime.seeds import generator_for

TEST_SHARE = 0.2  # Held out where a source has no test set.
MAX_LOADED_BYTES = 2**30  # A folder with more pixels than this is streamed.


@dataclass(frozen=True)
class Reading:
    """How a source is to be read. None leaves a matter to the source."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    class_order: ClassOrder | None = None
    train_images: int | None = None
    test_images: int | None = None
    stream: bool | None = None


AS_IT_IS = Reading()


@dataclass(frozen=True)
class Dataset:
    train: ImageSet
    test: ImageSet
    classes: int
    renumbered: bool  # The source's labels were not numbers from 0.

    @property
    def shape(self) -> tuple[int, int, int]:
        _, channels, height, width = self.train.pixels.shape
        return channels, height, width

    def channel_statistics(self) -> tuple[list[float], list[float]]:
        """The mean and standard deviation of each channel of the training set."""
        moments, count = torch.zeros(2, self.shape[0], dtype=torch.float64), 0
        for values in survey(self.train.pixels):
            count += len(values)
            moments += torch.stack([values.mean((2, 3)), values.square().mean((2, 3))]).double().sum(1)
        mean, square = moments / count
        std = (square - mean**2).clamp(min=0).sqrt()
        # Rounded, so that the number of threads that summed them leaves no trace.
        return mean.round(decimals=4).tolist(), torch.where(std < 1e-3, 1, std).round(decimals=4).tolist()


@memory_errors_as(InputError, "the data set")
def load_dataset(source: str, reading: Reading = AS_IT_IS) -> Dataset:
    arrays = _arrays(source, reading, labelled=True)
    parts, pixels = _parts(arrays), _pixels(arrays, source)
    shape = _shape(source, pixels[0], reading)
    if not reading.size and pixels[0].shape[1:] != pixels[-1].shape[1:]:
        raise InputError(f"{source}: x_train is {tuple(pixels[0].shape)}, but x_test is {tuple(pixels[-1].shape)}")
    sizes = [len(images) for images in pixels]
    columns = [
        to_label_column(arrays[f"y_{part}"], rows, f"{source}: y_{part}")
        for part, rows in zip(parts, sizes, strict=True)
    ]
    if len(unseen := np.setdiff1d(columns[-1], columns[0])) and len(np.setdiff1d(columns[0], columns[-1])):
        raise InputError(f"{source}: y_train and y_test label their classes differently: only y_test has {unseen[0]}")
    labels, renumbered = number_classes(np.concatenate(columns), source, keep=reading.class_order == "numbers")
    sets = [ImageSet(images, own) for images, own in zip(pixels, labels.split(sizes), strict=True)]
    train, test = sets if len(sets) == 2 else _hold_out(sets[0])
    train = _at_most(train, reading.train_images, "training images")
    test = _at_most(test, reading.test_images, "test images")
    held = _held(reading, reshaped(train.pixels, shape), reshaped(test.pixels, shape))
    return Dataset(ImageSet(held[0], train.labels), ImageSet(held[1], test.labels), int(labels.max()) + 1, renumbered)


@memory_errors_as(InputError, "the auxiliary data set")
def load_images(source: str, reading: Reading = AS_IT_IS) -> Pixels:
    """A source's training images, without labels. Its test images are never among them."""
    arrays = _arrays(source, reading, labelled=False)
    pixels = _pixels(arrays, source)[0]
    if "y_train" in arrays and "y_test" not in arrays and len(pixels) > 1:
        pixels = _hold_out(ImageSet(pixels, torch.zeros(len(pixels))))[0].pixels
    # Larger sizes are left to the caller, who may want only a few of the images.
    if source in NAMED and math.prod(shape := _shape(source, pixels, reading)) <= math.prod(PAPER_SHAPE):
        pixels = reshaped(pixels, shape)
    return _held(reading, pixels)[0]


def _parts(arrays: dict[str, Any]) -> list[str]:
    return ["train", "test"] if "x_test" in arrays else ["train"]


def _pixels(arrays: dict[str, Any], source: str) -> list[Pixels]:
    found = {f"{source}: x_{part}": arrays[f"x_{part}"] for part in _parts(arrays)}
    return list(found.values() if isinstance(arrays["x_train"], ImageFiles) else to_pixels(found))


def _shape(source: str, pixels: Pixels, reading: Reading) -> tuple[int, ...]:
    channels, *size = PAPER_SHAPE if source in NAMED and pixels.shape[1] == 1 else pixels.shape[1:]
    return reading.channels or channels, *(reading.size or size)


def _held(reading: Reading, *parts: Pixels) -> list[Pixels]:
    """Files are decoded now, unless they are to be streamed."""
    if not isinstance(parts[0], ImageFiles) or _streamed(reading, *parts):
        return list(parts)
    require_room((sum(map(len, parts)), *parts[0].shape[1:]))
    return [loaded(part) for part in parts]


def _streamed(reading: Reading, *parts: Pixels) -> bool:
    large = sum(math.prod(part.shape) for part in parts) > MAX_LOADED_BYTES
    return large if reading.stream is None else reading.stream


def _at_most(images: ImageSet, count: int | None, purpose: str) -> ImageSet:
    if count is None or count >= len(images):
        return images
    return images[torch.randperm(len(images), generator=generator_for(purpose))[:count]]


def _hold_out(images: ImageSet) -> tuple[ImageSet, ImageSet]:
    # The same rows under every seed, so that weights from one run are never scored on their training data in another.
    order = torch.randperm(len(images), generator=generator_for("test set"))
    held = max(1, round(TEST_SHARE * len(images)))
    return images[order[held:]], images[order[:held]]


def _arrays(source: str, reading: Reading, *, labelled: bool) -> dict[str, Any]:
    if source in NAMED:
        return NAMED[source]()
    if source and Path(source).is_dir():
        return read_folder(Path(source), reading.size, reading.class_order, labelled=labelled)
    if not Path(source).is_file():
        raise InputError(f"{source} is not a file or a folder. Give the path of one, or one of: {', '.join(NAMED)}")
    return read_arrays(Path(source), labelled=labelled)

"""Data sets by name or by path."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from splitaudit_core.data.folders import ClassOrder, read_folder
from splitaudit_core.data.images import ImageSet, conform, unit_range
from splitaudit_core.data.named import NAMED
from splitaudit_core.data.npz import KEYS, Array, number_classes, read_arrays, to_label_column, to_pixels
from splitaudit_core.errors import InputError
from splitaudit_core.seeds import generator_for

TEST_SHARE = 0.2  # Held out where a source has no test set.


@dataclass(frozen=True)
class Reading:
    """How a source is to be read. None leaves a matter to the source."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    class_order: ClassOrder | None = None
    test_images: int | None = None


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
        moments = torch.zeros(2, self.shape[0], dtype=torch.float64)
        for part in self.train.pixels.split(256):
            values = unit_range(part)
            moments += torch.stack([values.mean((2, 3)), values.square().mean((2, 3))]).double().sum(1)
        mean, square = moments / len(self.train)
        std = (square - mean**2).clamp(min=0).sqrt()
        # Rounded, so that the number of threads that summed them leaves no trace.
        return mean.round(decimals=4).tolist(), torch.where(std < 1e-3, 1, std).round(decimals=4).tolist()


def load_dataset(source: str, reading: Reading = AS_IT_IS) -> Dataset:
    arrays = _arrays(source, tuple(KEYS), reading)
    parts = ["train", "test"] if arrays.keys() & {"x_test", "y_test"} else ["train"]
    if missing := [key for part in parts for key in (f"x_{part}", f"y_{part}") if key not in arrays]:
        raise InputError(f"{source} has no {missing[0]}")
    pixels = [to_pixels(arrays[f"x_{part}"], f"{source}: x_{part}") for part in parts]
    shape = reading.channels or pixels[0].shape[1], *(reading.size or pixels[0].shape[2:])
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
    sets = [ImageSet(conform(images, shape), own) for images, own in zip(pixels, labels.split(sizes), strict=True)]
    train, test = sets if len(sets) == 2 else _hold_out(sets[0])
    if reading.test_images and reading.test_images < len(test):
        test = test[torch.randperm(len(test), generator=generator_for("test images"))[: reading.test_images]]
    return Dataset(train, test, int(labels.max()) + 1, renumbered)


def load_images(source: str, reading: Reading = AS_IT_IS) -> Tensor:
    """A source's training images, without labels. Its test images are never among them."""
    arrays = _arrays(source, ("x_train", "y_train", "y_test"), reading)
    pixels = to_pixels(arrays["x_train"], f"{source}: x_train")
    if "y_train" in arrays and "y_test" not in arrays and len(pixels) > 1:
        return _hold_out(ImageSet(pixels, torch.zeros(len(pixels))))[0].pixels
    return pixels


def _hold_out(images: ImageSet) -> tuple[ImageSet, ImageSet]:
    # The same rows under every seed, so that weights from one run are never scored on their training data in another.
    order = torch.randperm(len(images), generator=generator_for("test set"))
    held = max(1, round(TEST_SHARE * len(images)))
    return images[order[held:]], images[order[:held]]


def _arrays(source: str, wanted: tuple[str, ...], reading: Reading) -> dict[str, Array]:
    if source in NAMED:
        return NAMED[source]()
    if source and Path(source).is_dir():
        return read_folder(Path(source), reading.size, reading.class_order, labelled=wanted == tuple(KEYS))
    if not Path(source).is_file():
        raise InputError(f"{source} is not a file or a folder. Give the path of one, or one of: {', '.join(NAMED)}")
    return read_arrays(Path(source), wanted)

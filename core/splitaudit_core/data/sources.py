"""Data sets by name or by path."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from splitaudit_core.data.images import ImageSet, conform, unit_range
from splitaudit_core.data.npz import KEYS, Array, number_classes, read_arrays, to_label_column, to_pixels
from splitaudit_core.errors import InputError
from splitaudit_core.seeds import generator_for

TEST_SHARE = 0.2  # Held out where a source has no test set.
DOWNLOAD_TIMEOUT = 60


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


def load_dataset(source: str) -> Dataset:
    arrays = _arrays(source, tuple(KEYS))
    parts = ["train", "test"] if arrays.keys() & {"x_test", "y_test"} else ["train"]
    if missing := [key for part in parts for key in (f"x_{part}", f"y_{part}") if key not in arrays]:
        raise InputError(f"{source} has no {missing[0]}")
    pixels = [to_pixels(arrays[f"x_{part}"], f"{source}: x_{part}") for part in parts]
    if pixels[0].shape[1:] != pixels[-1].shape[1:]:
        raise InputError(f"{source}: x_train is {tuple(pixels[0].shape)}, but x_test is {tuple(pixels[-1].shape)}")
    sizes = [len(images) for images in pixels]
    columns = [
        to_label_column(arrays[f"y_{part}"], rows, f"{source}: y_{part}")
        for part, rows in zip(parts, sizes, strict=True)
    ]
    if len(unseen := np.setdiff1d(columns[-1], columns[0])) and len(np.setdiff1d(columns[0], columns[-1])):
        raise InputError(f"{source}: y_train and y_test label their classes differently: only y_test has {unseen[0]}")
    labels, renumbered = number_classes(np.concatenate(columns), source)
    sets = [ImageSet(*pair) for pair in zip(pixels, labels.split(sizes), strict=True)]
    train, test = sets if len(sets) == 2 else _hold_out(sets[0])
    return Dataset(train, test, int(labels.max()) + 1, renumbered)


def load_images(source: str) -> Tensor:
    """A source's training images, without labels. Its test images are never among them."""
    arrays = _arrays(source, ("x_train", "y_train", "y_test"))
    pixels = to_pixels(arrays["x_train"], f"{source}: x_train")
    if "y_train" in arrays and "y_test" not in arrays and len(pixels) > 1:
        return _hold_out(ImageSet(pixels, torch.zeros(len(pixels))))[0].pixels
    return pixels


def _hold_out(images: ImageSet) -> tuple[ImageSet, ImageSet]:
    # The same rows under every seed, so that weights from one run are never scored on their training data in another.
    order = torch.randperm(len(images), generator=generator_for("test set"))
    held = max(1, round(TEST_SHARE * len(images)))
    return images[order[held:]], images[order[:held]]


def _arrays(source: str, wanted: tuple[str, ...]) -> dict[str, Array]:
    if source in NAMED:
        return NAMED[source]()
    if not Path(source).is_file():
        raise InputError(f"{source} is not a file. Give the path of an .npz, or one of: {', '.join(NAMED)}")
    return read_arrays(Path(source), wanted)


def _digits() -> dict[str, Array]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = (torch.from_numpy(digits.images)[:, None] * 255 / 16).round().byte()
    return {"x_train": conform(pixels, (3, 32, 32)).numpy(), "y_train": digits.target}


def _cifar(name: str) -> dict[str, Array]:
    from torchvision import datasets

    cache = Path(os.environ.get("SPLITAUDIT_DATA") or Path.home() / ".cache" / "splitaudit")
    earlier_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT)  # torchvision sets none, and would hang behind a firewall.
    try:
        train, test = (getattr(datasets, name.upper())(cache, train=part, download=True) for part in (True, False))
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"could not download {name}: {error}. Put torchvision's copy of it in {cache}, give the path of an .npz "
            'file instead, or use "digits", which needs no download'
        ) from None
    finally:
        socket.setdefaulttimeout(earlier_timeout)
    return {
        "x_train": train.data,
        "y_train": np.array(train.targets),
        "x_test": test.data,
        "y_test": np.array(test.targets),
    }


NAMED: dict[str, Callable[[], dict[str, Array]]] = {
    "digits": _digits,
    "cifar10": partial(_cifar, "cifar10"),
    "cifar100": partial(_cifar, "cifar100"),
}

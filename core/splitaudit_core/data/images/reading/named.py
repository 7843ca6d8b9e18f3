"""The data sets that a config can give by name, with their original pixels."""

import os
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from splitaudit_core.data.reading.npz import Array
from splitaudit_core.errors import InputError

DOWNLOAD_TIMEOUT = 60
PAPER_SHAPE = (3, 32, 32)  # The colour sets have it, and the grey ones are brought to it by default.
WRITING = ("digits", "mnist", "svhn", "femnist")  # A mirrored character is not that character.


def _digits() -> dict[str, Array]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = (digits.images * 255 / 16).round().astype(np.uint8)
    return {"x_train": pixels, "y_train": digits.target}


def _from_torchvision(name: str, kind: str, **options: Any) -> dict[str, Array]:
    from torchvision import datasets

    cache = Path(os.environ.get("SPLITAUDIT_DATA") or Path.home() / ".cache" / "splitaudit")
    earlier_timeout, arrays = socket.getdefaulttimeout(), {}
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT)  # torchvision sets none, and would hang behind a firewall.
    try:
        for part in ("train", "test"):
            choice = {"split": part} if kind == "SVHN" else {"train": part == "train"}
            found = getattr(datasets, kind)(cache, download=True, **choice, **options)
            images = found.data.mT if kind == "EMNIST" else found.data  # Those are stored on their sides.
            arrays[f"x_{part}"] = np.asarray(images)
            arrays[f"y_{part}"] = np.asarray(found.labels if kind == "SVHN" else found.targets)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"could not download {name}: {error}. Put torchvision's copy of it in {cache}, give the path of an .npz "
            'file instead, or use "digits", which needs no download'
        ) from None
    finally:
        socket.setdefaulttimeout(earlier_timeout)
    return arrays


NAMED: dict[str, Callable[[], dict[str, Array]]] = {
    "digits": _digits,
    "cifar10": partial(_from_torchvision, "cifar10", "CIFAR10"),
    "cifar100": partial(_from_torchvision, "cifar100", "CIFAR100"),
    "mnist": partial(_from_torchvision, "mnist", "MNIST"),
    "fashion-mnist": partial(_from_torchvision, "fashion-mnist", "FashionMNIST"),
    "svhn": partial(_from_torchvision, "svhn", "SVHN"),
    "femnist": partial(_from_torchvision, "femnist", "EMNIST", split="byclass"),
}

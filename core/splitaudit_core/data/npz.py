"""Reading images and labels from an .npz file, in the forms that people save them."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitaudit_core.errors import InputError

Array = NDArray[Any]

KEYS = {
    "x_train": ("x_train", "train_x", "train_images", "x", "images", "data"),
    "y_train": ("y_train", "train_y", "train_labels", "y", "labels", "target", "targets"),
    "x_test": ("x_test", "test_x", "test_images", "x_val", "val_images"),
    "y_test": ("y_test", "test_y", "test_labels", "y_val", "val_labels"),
}
CHANNEL_COUNTS = (1, 3, 4)
MAX_CLASSES = 100_000


def read_arrays(path: Path, wanted: tuple[str, ...]) -> dict[str, Array]:
    """Those of the `wanted` arrays that the file holds, under their standard names. x_train is always among them."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not an .npz file, or was cut short")
    try:
        with np.load(path, allow_pickle=False) as archive:
            stored = {name.lower(): name for name in archive.files}
            found = {key: [stored[alias] for alias in KEYS[key] if alias in stored] for key in wanted}
            arrays = {key: np.asarray(archive[names[0]]) for key, names in found.items() if names}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if "x_train" not in arrays:
        raise InputError(f"{path} has no x_train; it holds: {', '.join(stored.values()) or 'nothing'}")
    return arrays


def to_pixels(array: Array, name: str) -> Tensor:
    """rows x channels x height x width, as uint8 where that loses nothing, else as float32 in [0, 1]."""
    if array.dtype.kind not in "buif" or array.ndim not in (3, 4) or not array.size:
        raise InputError(f"{name} must be numbers shaped rows x height x width [x channels], not {_describe(array)}")
    if array.ndim == 3:
        array = array[:, None]
    else:
        first, last = array.shape[1] in CHANNEL_COUNTS, array.shape[3] in CHANNEL_COUNTS
        if first == last:
            raise InputError(f"{name} is {_describe(array)}: the second or last axis, not both, must be 1, 3 or 4 long")
        array = array if first else array.transpose(0, 3, 1, 2)
    if array.dtype != np.uint8:
        array = _rescale(array, name)
    if array.shape[1] == 4 and (array[:, 3] == (255 if array.dtype == np.uint8 else 1)).all():
        array = array[:, :3]  # RGBA with nothing transparent.
    return torch.from_numpy(np.ascontiguousarray(array))


def _rescale(array: Array, name: str) -> Array:
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        raise InputError(f"{name} holds NaN or infinity")
    levels = array.astype(np.float32) * np.float32(255 if high <= 1 else 1)
    nearest = levels.round()
    tolerance = 0.1 if array.dtype == np.float16 else 1e-3
    whole = bool(np.abs(levels - nearest).max() < tolerance)
    # Fractions that peak a little above 1 were rescaled some other way, and would pass for black images.
    if low < 0 or high > 255 or (1 < high < 64 and not whole):
        raise InputError(
            f"{name} runs from {low:g} to {high:g}. Save pixels in [0, 1] or [0, 255], before normalisation, "
            "and give that as data.mean and data.std"
        )
    return nearest.astype(np.uint8) if whole else levels / np.float32(255)


def to_label_column(array: Array, rows: int, name: str) -> Array:
    """One label a row, from a list, a column or one-hot rows."""
    if array.ndim == 2 and array.shape[1] > 1 and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all():
        array = array.argmax(1)
    if array.shape not in ((rows,), (rows, 1)):
        raise InputError(f"{name} must hold one label for each of {rows} images, but is {_describe(array)}")
    array = array.reshape(rows)
    if array.dtype.kind in "US":
        names = array.astype(str)
        return names.astype(np.int64) if np.char.isdecimal(names).all() else names
    if array.dtype.kind not in "buif" or not np.isfinite(array).all() or (array != np.round(array)).any():
        raise InputError(f"{name} must hold whole numbers or names")
    return array.astype(np.int64)


def number_classes(labels: Array, name: str, *, keep: bool = False) -> tuple[Tensor, bool]:
    """Class numbers, and whether they had to be assigned. Numbers stay if they start at 0, or with `keep`."""
    names, ranks = np.unique(labels, return_inverse=True)
    if len(names) < 2:
        raise InputError(f"{name} has only one class")
    numeric = labels.dtype.kind == "i"
    if numeric and names[0] < 0 and len(names) > 2:
        raise InputError(f"{name} has the label {names[0]}: remove unlabelled images, or number the classes from 0")
    renumbered = not numeric or bool(names[0] < 0 if keep else names[0] != 0)
    numbers = ranks if renumbered else labels
    if numbers.max() >= MAX_CLASSES:
        raise InputError(f"{name} has the label {names[-1]}, and the limit is {MAX_CLASSES} classes")
    return torch.from_numpy(numbers.astype(np.int64)), renumbered


def _describe(array: Array) -> str:
    return f"{array.dtype} of shape {array.shape}"

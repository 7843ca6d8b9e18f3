"""Labels as class numbers, from the forms that people save them in."""

import numpy as np
import torch
from torch import Tensor

from splitaudit_core.data.reading.npz import Array, describe
from splitaudit_core.errors import InputError

MAX_CLASSES = 100_000


def to_label_column(array: Array, rows: int, name: str) -> Array:
    """One label a row, from a list, a column or one-hot rows."""
    if array.ndim == 2 and array.shape[1] > 1 and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all():
        array = array.argmax(1)
    if array.shape not in ((rows,), (rows, 1)):
        raise InputError(f"{name} must hold one label for each of {rows} rows, but is {describe(array)}")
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
        raise InputError(f"{name} has the label {names[0]}: remove unlabelled rows, or number the classes from 0")
    renumbered = not numeric or bool(names[0] < 0 if keep else names[0] != 0)
    numbers = ranks if renumbered else labels
    if numbers.max() >= MAX_CLASSES:
        raise InputError(f"{name} has the label {names[-1]}, and the limit is {MAX_CLASSES} classes")
    return torch.from_numpy(numbers.astype(np.int64)), renumbered

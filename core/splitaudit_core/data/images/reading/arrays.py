"""Arrays as pixels and class numbers, from the forms that people save them in."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitaudit_core.data.images.reading.bit_depth import WIDEST, Levels, bit_depth, to_bytes
from splitaudit_core.errors import InputError

Array = NDArray[Any]

CHANNEL_COUNTS = (1, 3, 4)
MAX_CLASSES = 100_000
CHUNK_VALUES = 2**20  # Converted at a time, so that the working copies stay small.


def to_pixels(parts: Mapping[str, Array]) -> list[Tensor]:
    """A data set's named parts as rows x channels x height x width: uint8, or else float32 in [0, 1]."""
    arrays = {name: _channels_first(array, name) for name, array in parts.items()}
    integers = {name: each for name, each in arrays.items() if each.dtype.kind != "f" and each.dtype != np.uint8}
    arrays |= {name: _from_floats(each, name) for name, each in arrays.items() if each.dtype.kind == "f"}
    arrays |= _from_integers(integers) if integers else {}
    return [torch.from_numpy(np.ascontiguousarray(_without_opaque_alpha(array))) for array in arrays.values()]


def _channels_first(array: Array, name: str) -> Array:
    if array.dtype.kind not in "buif" or array.ndim not in (3, 4) or not array.size:
        raise InputError(f"{name} must be numbers shaped rows x height x width [x channels], not {_describe(array)}")
    if array.ndim == 3:
        return array[:, None]
    first, last = array.shape[1] in CHANNEL_COUNTS, array.shape[3] in CHANNEL_COUNTS
    if first == last:
        raise InputError(f"{name} is {_describe(array)}: the second or last axis, not both, must be 1, 3 or 4 long")
    return array if first else array.transpose(0, 3, 1, 2)


def _without_opaque_alpha(array: Array) -> Array:
    opaque = array.shape[1] == 4 and (array[:, 3] == (255 if array.dtype == np.uint8 else 1)).all()
    return array[:, :3] if opaque else array


def _from_integers(arrays: dict[str, Array]) -> dict[str, Array]:
    """All parts share one depth, so that a dark test set stays dark."""
    if max(_peak(array, name, WIDEST) for name, array in arrays.items()) <= 1:
        return {name: _converted(array, lambda chunk: chunk.astype(np.uint8) * 255) for name, array in arrays.items()}
    # An opaque alpha channel may fill all 16 bits, whatever the colours use.
    arrays = {
        name: array[:, :3] if array.shape[1] == 4 and array[:, 3].min() == WIDEST else array
        for name, array in arrays.items()
    }
    depth = bit_depth(Levels.of(chunk) for array in arrays.values() for chunk in _chunks(array))
    return {name: _converted(array, partial(to_bytes, depth=depth)) for name, array in arrays.items()}


def _from_floats(array: Array, name: str) -> Array:
    peak = _peak(array, name, 255)

    def levels(chunk: Array) -> Array:
        return chunk.astype(np.float32) * np.float32(255 if peak <= 1 else 1)

    tolerance = 0.1 if array.dtype == np.float16 else 1e-3
    if all(np.abs(each - each.round()).max() < tolerance for each in map(levels, _chunks(array))):
        return _converted(array, lambda chunk: levels(chunk).round())
    # Fractions that peak a little above 1 were rescaled some other way, and would pass for black images.
    if 1 < peak < 64:
        raise _out_of_range(array, name)
    return _converted(array, lambda chunk: levels(chunk) / np.float32(255), np.float32)


def _peak(array: Array, name: str, limit: int) -> float:
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        raise InputError(f"{name} holds NaN or infinity")
    if low < 0 or high > limit:
        raise _out_of_range(array, name)
    return high


def _out_of_range(array: Array, name: str) -> InputError:
    return InputError(
        f"{name} runs from {array.min():g} to {array.max():g}. Save pixels in [0, 1] or [0, 255], or as integers of "
        "up to 16 bits, before normalisation, and give that as data.mean and data.std"
    )


def _chunks(array: Array) -> list[Array]:
    return np.array_split(array, min(len(array), -(-array.size // CHUNK_VALUES)))


def _converted(array: Array, convert: Callable[[Array], Array], dtype: type = np.uint8) -> Array:
    result: Array = np.empty(array.shape, dtype)
    for target, chunk in zip(_chunks(result), _chunks(array), strict=True):
        target[:] = convert(chunk)
    return result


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

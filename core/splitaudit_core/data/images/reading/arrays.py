"""Arrays as pixels, from the forms that people save them in."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from splitaudit_core.data.images.reading.bit_depth import WIDEST, Levels, bit_depth, to_bytes
from splitaudit_core.data.reading.npz import Array, describe
from splitaudit_core.errors import InputError

CHANNEL_COUNTS = (1, 3, 4)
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
        advice = ". For features, use the model mlp or one of your own" * (array.ndim == 2)
        raise InputError(
            f"{name} must be numbers shaped rows x height x width [x channels], not {describe(array)}{advice}"
        )
    if array.ndim == 3:
        return array[:, None]
    first, last = array.shape[1] in CHANNEL_COUNTS, array.shape[3] in CHANNEL_COUNTS
    if first == last:
        raise InputError(f"{name} is {describe(array)}: the second or last axis, not both, must be 1, 3 or 4 long")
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
        "up to 16 bits, before normalisation, and give that as data.mean and data.std. If they are not "
        'images, set data.kind = "signals"'
    )


def _chunks(array: Array) -> list[Array]:
    return np.array_split(array, min(len(array), -(-array.size // CHUNK_VALUES)))


def _converted(array: Array, convert: Callable[[Array], Array], dtype: type = np.uint8) -> Array:
    result: Array = np.empty(array.shape, dtype)
    for target, chunk in zip(_chunks(result), _chunks(array), strict=True):
        target[:] = convert(chunk)
    return result

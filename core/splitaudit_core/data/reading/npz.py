"""Finding the data and labels in an .npz file, under the names that people give them."""

import math
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy
from numpy.typing import NDArray
from torch import Tensor

from splitaudit_core.errors import InputError
from splitaudit_core.runtime.memory import require_memory

Array = NDArray[Any]
# Rows are only ever paired with labels of their own part. The part "" is a whole data set.
TRAINING_PARTS = ("train", "")
TEST_PARTS = ("test", "val", "valid", "validation")


@dataclass(frozen=True)
class Header:
    member: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def name(self) -> str:
        return self.member.removesuffix(".npy")

    @property
    def peak_bytes(self) -> int:
        """The array, the pixels or labels made from it, and those again when they are shared out."""
        return math.prod(self.shape) * (self.dtype.itemsize + 2 * (4 if self.dtype.kind == "f" else 1))


def read_arrays(path: Path, *, labelled: bool) -> dict[str, Array]:
    """x_train and y_train, and x_test and y_test if there is such a pair. Unless `labelled`, y_train may be missing."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not an .npz file, or was cut short")
    try:
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if name.endswith(".npy") and "/" not in name]
            headers = [_header(archive, member) for member in members]
            chosen = _choose(headers, path, labelled=labelled)
            return {key: _array(archive, header.member) for key, header in chosen.items()}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def parts_of(arrays: dict[str, Any], letter: str) -> dict[str, Any]:
    """With "x" the data, and with "y" the labels, of the training part and of any test part."""
    return {name: arrays[name] for name in (f"{letter}_train", f"{letter}_test") if name in arrays}


def to_numbers(source: str, arrays: dict[str, Any], *, may_lack: bool) -> list[Tensor]:
    """The parts as float32, whatever their range. With `may_lack`, NaN stands for a missing value."""
    parts = []
    for name, array in parts_of(arrays, "x").items():
        if array.dtype.kind not in "buif" or not array.size:
            raise InputError(f"{source}: {name} must hold real numbers, not {describe(array)}")
        if array.shape[1:] != (shape := arrays["x_train"].shape)[1:]:
            raise InputError(f"{source}: x_train is {shape}, but {name} is {array.shape}")
        with np.errstate(over="ignore"):
            parts.append(numbers := torch.from_numpy(np.ascontiguousarray(array, np.float32)))
        if numbers.isinf().any() or (not may_lack and numbers.isnan().any()):
            problem = "infinity" if numbers.isinf().any() else "NaN: fill its gaps, and pad short signals with zeros"
            raise InputError(f"{source}: {name} holds {problem}")
    return parts


def describe(array: Array) -> str:
    return f"{array.dtype} of shape {array.shape}"


def _header(archive: zipfile.ZipFile, member: str) -> Header:
    with archive.open(member) as file:
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read(file)
    return Header(member, shape, dtype)


def _array(archive: zipfile.ZipFile, member: str) -> Array:
    with archive.open(member) as file:
        return npy.read_array(file, allow_pickle=False)


def _choose(headers: list[Header], path: Path, *, labelled: bool) -> dict[str, Header]:
    def lacks(key: str) -> InputError:
        return InputError(f"{path} has no {key}; it holds: {', '.join(each.name for each in headers) or 'nothing'}")

    found = {part: _candidates(headers, part) for part in (*TRAINING_PARTS, *TEST_PARTS)}
    training = next((part for part in TRAINING_PARTS if found[part][0]), None)
    if training is None:
        raise lacks("x_train")
    test = next((part for part in TEST_PARTS if all(found[part])), None)
    chosen = _pair(found[training], "train", path) | (_pair(found[test], "test", path) if test else {})
    # Weighed first, as no missing array matters in a file that cannot be held.
    require_memory(
        sum(header.peak_bytes for header in chosen.values()),
        f"{path}, with {chosen['x_train'].name} of shape {chosen['x_train'].shape},",
        "save fewer or smaller images, or save them as files in a folder, which can be streamed",
    )
    if labelled:
        for part in (training, *(() if test else TEST_PARTS)):
            images, labels = found[part]
            if images and not labels:
                raise lacks(f"{_names(part)[1][0]} to go with {images[0].name}")
            if labels and not images:
                raise lacks(f"{_names(part)[0][0]} to go with {labels[0].name}")
    return chosen


def _names(part: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Of a part's data, and of its labels."""
    if not part:
        return ("x", "images", "data", "signals", "features"), ("y", "labels", "target", "targets")
    return (f"x_{part}", *(f"{part}_{name}" for name in ("x", "images", "signals", "features"))), (
        f"y_{part}",
        f"{part}_y",
        f"{part}_labels",
    )


def _candidates(headers: list[Header], part: str) -> list[list[Header]]:
    return [[each for each in headers if each.name.lower() in names] for names in _names(part)]


def _pair(candidates: list[list[Header]], role: str, path: Path) -> dict[str, Header]:
    """Among several, shapes rule out such arrays as flattened images or the classes' names."""
    images, labels = candidates
    images = [each for each in images if len(each.shape) > 2] or images
    labels = [each for each in labels if each.shape[:1] == images[0].shape[:1]] or labels
    for kind, found in (("images", images), ("labels", labels)):
        if len(found) > 1:
            raise InputError(f"{path}: either {found[0].name} or {found[1].name} could be the {kind}: keep only one")
    return {f"x_{role}": images[0]} | ({f"y_{role}": labels[0]} if labels else {})

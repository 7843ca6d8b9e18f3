"""A data set of images, from the arrays or files of a source."""

import math
from typing import Any

from splitaudit_core.data.images.format import ImageFormat
from splitaudit_core.data.images.pixels import Pixels, loaded
from splitaudit_core.data.images.reading.arrays import to_pixels
from splitaudit_core.data.images.reading.files import ImageFiles
from splitaudit_core.data.images.reading.named import NAMED, PAPER_SHAPE, WRITING
from splitaudit_core.data.reading.dataset import Dataset, Reading, labelled_sets, training_rows
from splitaudit_core.data.reading.npz import parts_of
from splitaudit_core.data.stored import LabelledSet, require_room
from splitaudit_core.errors import InputError

MAX_LOADED_BYTES = 2**30  # A folder with more pixels than this is streamed.


def image_dataset(source: str, arrays: dict[str, Any], reading: Reading) -> Dataset:
    reading.refuse_all_but("images", "size", "channels", "stream")
    pixels = _pixels(arrays, source)
    images = _format(source, pixels[0], reading)
    if not reading.size and pixels[0].shape[1:] != pixels[-1].shape[1:]:
        raise InputError(f"{source}: x_train is {tuple(pixels[0].shape)}, but x_test is {tuple(pixels[-1].shape)}")
    train, test, classes, renumbered = labelled_sets(source, pixels, list(parts_of(arrays, "y").values()), reading)
    held = _held(reading, images.conformed(train.data), images.conformed(test.data))
    return Dataset(LabelledSet(held[0], train.labels), LabelledSet(held[1], test.labels), classes, renumbered, images)


def auxiliary_images(source: str, arrays: dict[str, Any], reading: Reading) -> Pixels:
    pixels = training_rows(_pixels(arrays, source)[0], has_labels="y_train" in arrays, has_test_part="y_test" in arrays)
    # Larger sizes are left to the caller, who may want only a few of the images.
    if source in NAMED and math.prod((images := _format(source, pixels, reading)).shape) <= math.prod(PAPER_SHAPE):
        pixels = images.conformed(pixels)
    return _held(reading, pixels)[0]


def _pixels(arrays: dict[str, Any], source: str) -> list[Pixels]:
    found = {f"{source}: {name}": part for name, part in parts_of(arrays, "x").items()}
    return list(found.values() if isinstance(arrays["x_train"], ImageFiles) else to_pixels(found))


def _format(source: str, pixels: Pixels, reading: Reading) -> ImageFormat:
    channels, *size = PAPER_SHAPE if source in NAMED and pixels.shape[1] == 1 else pixels.shape[1:]
    height, width = reading.size or size
    shape = reading.channels or channels, height, width
    return ImageFormat(shape=shape, augment=("crop",) if source in WRITING else ("crop", "flip"))


def _held(reading: Reading, *parts: Pixels) -> list[Pixels]:
    """Files are decoded now, unless they are to be streamed."""
    large = sum(math.prod(part.shape) for part in parts) > MAX_LOADED_BYTES
    if not isinstance(parts[0], ImageFiles) or (large if reading.stream is None else reading.stream):
        return list(parts)
    require_room((sum(map(len, parts)), *parts[0].shape[1:]))
    return [loaded(part) for part in parts]

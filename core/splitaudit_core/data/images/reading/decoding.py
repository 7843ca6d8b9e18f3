"""One image file as upright RGB bytes."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION

from splitaudit_core.data.images.reading.bit_depth import STRETCH, Levels, to_bytes
from splitaudit_core.errors import InputError

# In place of a data set's depth:
NO_WIDE_FILES = 0
UNRECORDED = -1  # The run was prepared before depths were, and took every wide file to use all 16 bits.

WIDE_SAMPLES = re.compile(r";16([BLN])")  # In Pillow's raw modes, with the byte order: big, little or native.
OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


@contextmanager
def opened(path: str) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from None


def wide_levels(path: str) -> Levels | None:
    """None for a file of 8 bits, of which only the header is read."""
    with opened(path) as image:
        if not _is_wide(image):
            return None
        if _only_high_bytes(image):
            return Levels(int(np.asarray(image.convert("RGB")).max()) << 8, stretched=False)
        return Levels.of(_wide_values(image, path))


def read_rgb(path: str, depth: int) -> Image.Image:
    """`depth` is that of the data set's 16-bit files."""
    with opened(path) as image:
        upright = _narrowed(image, path, depth) if _is_wide(image) else ImageOps.exif_transpose(image)
        if upright.has_transparency_data:
            upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
        return upright.convert("RGB")


def _narrowed(image: ImageFile.ImageFile, path: str, depth: int) -> Image.Image:
    if depth == NO_WIDE_FILES:
        raise ValueError("it has 16 bits, but is named as a JPEG or has changed since its folder was first read")
    if depth in (16, UNRECORDED) and not image.mode.startswith("I"):
        return ImageOps.exif_transpose(image)  # Pillow keeps the high byte of a colour.
    if _only_high_bytes(image):
        raise ValueError(f"its data set uses {depth} of 16 bits, which needs a grey or RGB PNG or TIFF without alpha")
    values = _wide_values(image, path)
    return Image.fromarray(
        (values / STRETCH).round().astype(np.uint8) if depth == UNRECORDED else to_bytes(values, depth)
    )


def _is_wide(image: ImageFile.ImageFile) -> bool:
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise ValueError("its pixels are 32-bit numbers of no known range: save it with 8 or 16 bits")
    tags = getattr(image, "tag_v2", {})
    if len(image.getbands()) > 1 and tags.get(PLANAR_CONFIGURATION) == 2 and 16 in tags.get(BITSPERSAMPLE, ()):
        raise ValueError("its 16-bit colours are in separate planes, which Pillow misreads: save them interleaved")
    return image.mode.startswith("I") or any(
        WIDE_SAMPLES.search(str(options)) or (decoder.startswith("ppm") and 65535 in tuple(options or ()))
        for decoder, _, _, options in image.tile or ()
    )


def _only_high_bytes(image: ImageFile.ImageFile) -> bool:
    return not (image.mode.startswith("I") or (image.mode == "RGB" and image.format in ("PNG", "TIFF")))


def _wide_values(image: ImageFile.ImageFile, path: str) -> NDArray[Any]:
    values = np.asarray(ImageOps.exif_transpose(image))
    if image.mode != "RGB":
        return values
    # Pillow has no 16-bit colour, and gave the high bytes. Told the opposite byte order, it gives the low ones.
    with Image.open(path) as again:
        again.tile = [_in_other_order(tile) for tile in again.tile]
        return values.astype(np.uint16) << 8 | np.asarray(ImageOps.exif_transpose(again))


def _in_other_order(tile: Any) -> Any:
    *place, options = tile
    raw_mode, *rest = (options,) if isinstance(options, str) else options
    swapped = WIDE_SAMPLES.sub(lambda match: f";16{OTHER_ORDER[match[1]]}", raw_mode)
    fields = *place, swapped if isinstance(options, str) else (swapped, *rest)
    return getattr(tile, "_make", tuple)(fields)  # A named tuple since Pillow 11.

"""Pixels of 8 to 16 bits in 16-bit files and arrays read as their 8-bit copy does."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

import splitaudit
from splitaudit.config.identity import digest
from splitaudit_core.data.images.pixels import loaded
from splitaudit_core.data.sources import Reading, load_dataset, load_images
from splitaudit_core.data.stored import joined, read_stored, write_stored
from splitaudit_core.runtime.files import read_tensors, write_tensors

CPU = torch.device("cpu")
STREAMED = Reading(stream=True)
COLOUR = np.random.default_rng(0).integers(0, 256, (8, 6, 5, 3), dtype=np.uint8)
COLOUR[1:] //= 20  # Only the first is bright, and it is no test image.
GREY = COLOUR[..., 0]


def shifted(images, depth):
    return images.astype(np.uint16) << (depth - 8)


def stretched(images, depth):
    return (images * ((2**depth - 1) / 255)).round().astype(np.uint16)


def wide_colour(image, path, planes=1):
    """Pillow writes no 16-bit colour."""
    height, width, channels = image.shape
    if path.suffix == ".ppm":
        return path.write_bytes(b"P6 %d %d 65535\n" % (width, height) + image.astype(">u2").tobytes())
    if path.suffix in (".tif", ".tiff"):  # The latter is compressed, which takes another decoder.
        data = image.astype("<u2").tobytes()
        data, packing = (zlib.compress(data), 8) if path.suffix == ".tiff" else (data, 1)
        tags = {256: width, 257: height, 258: 16, 259: packing, 262: 2, 273: 8, 277: channels, 278: height}
        tags |= {279: len(data), 284: planes}
        entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
        directory = struct.pack("<H", len(tags)) + entries + bytes(4)
        return path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory)
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, {3: 2, 4: 6}[channels], 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in image)),
        b"IEND",
    )
    body = b"".join(struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)


def folder(root, images, ending=".png"):
    for number, image in enumerate(images):
        path = root / ("train" if number < 6 else "test") / "ab"[number // 3 if number < 6 else number % 2]
        path.mkdir(parents=True, exist_ok=True)
        if image.ndim == 3 and image.dtype == np.uint16:
            wide_colour(image, path / f"{number}{ending}")
        else:
            Image.fromarray(image).save(path / f"{number}{ending}")
    return str(root)


def archive(root, images):
    labels = np.arange(8) % 2
    np.savez(root / "data.npz", x_train=images[:6], y_train=labels[:6], x_test=images[6:], y_test=labels[6:])
    return str(root / "data.npz")


def assert_reads_as(source, expected, stream=False):
    expected = torch.from_numpy(expected)
    expected = expected[:, None] if expected.ndim == 3 else expected.permute(0, 3, 1, 2)
    dataset = load_dataset(source, reading := Reading(stream=stream))
    found = torch.cat([loaded(dataset.train.data), loaded(dataset.test.data)])
    assert found.equal(expected.expand_as(found))
    assert loaded(load_images(source, reading)).equal(found[:6])


@pytest.mark.parametrize("depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("widen", [shifted, stretched])
class TestEveryDepth:
    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize("ending", [".png", ".tif", ".tiff"])
    @pytest.mark.parametrize("images", [GREY, COLOUR], ids=["grey", "colour"])
    def test_in_files(self, tmp_path, widen, depth, images, ending, stream):
        assert_reads_as(folder(tmp_path, widen(images, depth), ending), images, stream)

    def test_among_8_bit_files(self, tmp_path, widen, depth):
        mixed = [image if number % 2 else widen(image, depth) for number, image in enumerate(GREY)]
        assert_reads_as(folder(tmp_path, mixed), GREY)

    @pytest.mark.parametrize("dtype", ["<u2", ">u2", "int32", "int64"])
    def test_in_an_npz(self, tmp_path, widen, depth, dtype):
        assert_reads_as(archive(tmp_path, widen(COLOUR, depth).astype(dtype)), COLOUR)


def test_dark_images_that_an_editor_widened_stay_dark(tmp_path):
    assert_reads_as(folder(tmp_path, [GREY[0], *stretched(GREY[1:], 16)]), GREY)


@pytest.mark.parametrize("ending", [".png", ".ppm"])
def test_a_format_whose_low_bytes_cannot_be_read_must_use_all_16_bits(tmp_path, ending):
    def saved(depth):
        alpha = np.full((*GREY.shape, int(ending == ".png")), 65535, np.uint16)
        return folder(tmp_path / str(depth), np.concatenate([stretched(COLOUR, depth), alpha], 3), ending)

    assert_reads_as(saved(16), COLOUR)
    with pytest.raises(splitaudit.InputError, match=r"uses 1[24] of 16 bits"):
        load_dataset(saved(12))


def test_wide_colours_in_separate_planes_are_refused(tmp_path):
    wide_colour(shifted(COLOUR[0], 12), tmp_path / "planes.tif", planes=2)
    with pytest.raises(splitaudit.InputError, match="separate planes"):
        load_images(str(tmp_path))


def test_each_streamed_set_keeps_its_depth_when_joined_and_stored(tmp_path):
    sets = [load_images(folder(tmp_path / str(depth), shifted(GREY, depth)), STREAMED) for depth in (10, 14)]
    write_stored(tmp_path / "stored", joined(*sets)[torch.tensor([7, 0, 1, 6])])
    assert np.array_equal(loaded(read_stored(tmp_path / "stored", CPU))[:, 0], GREY[[1, 0, 1, 0]])


def test_a_streamed_run_that_recorded_no_depth_reads_what_it_was_trained_on(tmp_path):
    files = load_images(folder(tmp_path / "images", wide := shifted(GREY, 12)), STREAMED)
    write_stored(path := tmp_path / "stored", files)
    write_tensors(path, {name: read_tensors(path)[name] for name in ("paths", "image_shape")})
    assert np.array_equal(loaded(old := read_stored(path, CPU))[:, 0], (wide[:6] / 257).round())
    assert digest([old]) != digest([files])


@pytest.mark.parametrize(("first", "message"), [(shifted(GREY, 10), "had 10 bits"), (GREY, "has changed")])
def test_a_file_that_outgrows_the_depth_is_refused(tmp_path, first, message):
    files = load_images(folder(tmp_path, first), STREAMED)
    folder(tmp_path, shifted(GREY, 12))
    with pytest.raises(splitaudit.InputError, match=rf"0\.png.*{message}"):
        loaded(files)


def test_integers_of_more_than_16_bits_are_refused(tmp_path):
    with pytest.raises(splitaudit.InputError, match="up to 16 bits"):
        load_dataset(archive(tmp_path, GREY.astype(np.int32) << 12))

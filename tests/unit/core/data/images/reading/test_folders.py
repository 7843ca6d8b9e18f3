"""Folders of images as people keep them, in memory and streamed."""

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import splitaudit
from samples import grey, save
from splitaudit_core.data.images.pixels import loaded
from splitaudit_core.data.images.reading.files import ImageFiles
from splitaudit_core.data.sources import Reading, load_dataset

BY_NAME = Reading(class_order="names")


def turned(image, path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save(image.transpose(Image.Transpose.ROTATE_90), path, exif=exif)


def clean_folder(root, classes=("cat", "dog")):
    for number in range(12):
        save(grey(number).convert("RGB"), root / classes[number % 2] / f"{number}.png")
    return root


def same(first, second):
    pairs = zip((first.train, first.test), (second.train, second.test), strict=True)
    return all(loaded(a.data).equal(loaded(b.data)) and a.labels.equal(b.labels) for a, b in pairs)


def test_a_messy_folder_reads_like_a_clean_one(tmp_path):
    ways = [
        lambda image, stem: save(image, stem.with_suffix(".PNG")),
        lambda image, stem: save(image.convert("RGBA"), stem.with_suffix(".png")),
        lambda image, stem: save(image.convert("P"), stem.with_suffix(".bmp")),
        lambda image, stem: save(Image.fromarray(np.asarray(image).astype(np.uint16) * 257), stem.with_suffix(".tif")),
        lambda image, stem: save(image, stem.with_suffix(".webp"), lossless=True),
        lambda image, stem: turned(image, stem.with_suffix(".png")),
    ]
    root = tmp_path / "messy" / "unpacked"
    for number in range(12):
        ways[number // 2](grey(number), root / ("cat", "dog")[number % 2] / str(number))
    for stray in ("notes.txt", "cat/Thumbs.db", "cat/._0.png", "__MACOSX/cat/1.png", ".git/dog/2.png", "empty/x.csv"):
        (root / stray).parent.mkdir(parents=True, exist_ok=True)
        (root / stray).write_text("stray")
    clean = load_dataset(str(clean_folder(tmp_path / "clean")), BY_NAME)
    assert (clean.shape, clean.classes, len(clean.test)) == ((3, 8, 6), 2, 2)
    assert same(clean, load_dataset(str(root.parent), BY_NAME))


def test_mixed_sizes_become_one_and_a_val_folder_is_the_test_set(tmp_path):
    for number, side in enumerate((10, 20, 20, 20, 40, 20)):
        save(
            grey(number, (side, 2 * side)),
            tmp_path / ("training_set" if number < 4 else "Val") / "ab"[number % 2] / f"{number}.jpg",
        )
    found = load_dataset(str(tmp_path), BY_NAME)
    assert (found.shape, len(found.train), len(found.test)) == ((3, 20, 20), 4, 2)


@pytest.mark.parametrize(
    ("name", "message"), [("cat/cut.jpg", r"cannot read the image .*cut\.jpg"), ("cat/phone.HEIC", "convert it")]
)
def test_an_image_that_cannot_be_read_is_named(tmp_path, name, message):
    (clean_folder(tmp_path) / name).write_bytes(b"\xff\xd8")
    with pytest.raises(splitaudit.InputError, match=message):
        load_dataset(str(tmp_path), BY_NAME)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (("old/cat", "old/dog", "new/cat", "new/dog"), "either could be the classes"),
        (("car", "train/steam", "train/diesel"), "neither the training set nor the test set"),
        (("train/cat", "train/dog", "val"), "has no class folders"),
    ],
)
def test_an_ambiguous_layout_is_refused(tmp_path, folders, message):
    for number, name in enumerate(folders):
        save(grey(number), tmp_path / name / "0.png")
    with pytest.raises(splitaudit.InputError, match=message):
        load_dataset(str(tmp_path), BY_NAME)


def test_numbered_classes_are_ambiguous_for_a_trained_model(tmp_path):
    source = str(clean_folder(tmp_path, ("2", "10")))
    with pytest.raises(splitaudit.InputError, match=r"data\.class_order"):
        load_dataset(source)
    assert load_dataset(source, Reading(class_order="numbers")).train.labels.unique().tolist() == [2, 10]


def test_files_are_indexed_like_pixels(tmp_path):
    files = load_dataset(str(clean_folder(tmp_path)), Reading(class_order="names", stream=True)).train.data
    rows = torch.tensor([3, 0, 3])
    assert loaded(files[rows]).equal(loaded(files)[rows])
    assert loaded(ImageFiles.from_tensors(**files[2:5].as_tensors())).equal(loaded(files)[2:5])

"""Folders of images as people keep them, in memory and streamed."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import splitaudit
from splitaudit_core.data.images.pixels import loaded
from splitaudit_core.data.images.reading.files import ImageFiles
from splitaudit_core.data.sources import Reading, load_dataset
from support import identical, write_config

BY_NAME = Reading(class_order="names")
PEAK = """
import resource, sys, time, splitaudit
from concurrent.futures import ThreadPoolExecutor
run = splitaudit.prepare(sys.argv[1], sys.argv[2])
with ThreadPoolExecutor() as threads:
    server = threads.submit(splitaudit.server, run / "server", listen="127.0.0.1:0", progress=False)
    while not (server.done() or (run / "server" / "address").exists()):
        time.sleep(0.05)
    splitaudit.client(run / "client-0", server=(run / "server" / "address").read_text(), progress=False)
splitaudit.score(run, progress=False)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def grey(number, size=(8, 6)):
    return Image.fromarray(np.random.default_rng(number).integers(0, 256, size, dtype=np.uint8))


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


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
    return all(loaded(a.pixels).equal(loaded(b.pixels)) and a.labels.equal(b.labels) for a, b in pairs)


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


def test_a_streamed_run_equals_one_in_memory(config, inputs, tmp_path):
    digits = np.load(inputs / "digits.npz")
    for number, (image, label) in enumerate(zip(digits["x_train"][:200], digits["y_train"], strict=False)):
        save(Image.fromarray(image), tmp_path / "images" / str(label) / f"{number}.png")
    source, brief = str(tmp_path / "images"), {"queries": 200, "fit": {"steps": 3}}
    found = {}
    for stream in (False, True):
        settings = config(
            data={"source": source, "channels": 1, "stream": stream},
            training={"clients": 1},
            attack=[{"name": "probe", "data": source, "samples": 10, **brief}, {"name": "softtrain", **brief}],
            inversion=[{"name": "decoder", "level": "L0", "steps": 3}],
            transfer={"pgd_steps": 1},
        )
        found[stream] = splitaudit.run(settings, tmp_path / str(stream), progress=False)
    assert found[True].complete
    assert isinstance(load_dataset(source, Reading(stream=True)).train.pixels, ImageFiles)
    assert found[True].inversions[0].mse == found[False].inversions[0].mse
    for weights in ("victim", "attacker-probe/surrogate", "attacker-softtrain/surrogate"):
        assert identical(*(tmp_path / run / f"{weights}.safetensors" for run in ("True", "False")))


@pytest.mark.long
def test_peak_memory_stays_flat_when_a_streamed_folder_grows_tenfold(config, tmp_path):
    save(grey(0, (224, 224)), original := tmp_path / "original.bmp")
    peaks = []
    for count in (320, 3200):
        for number in range(count):
            (folder := tmp_path / f"images-{count}" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.bmp").hardlink_to(original)
        settings = config(
            data={"source": str(folder.parent), "stream": True, "augment": [], "test_images": 64},
            model={"name": "for_large_images", "server_layers": 1},
            training={"clients": 1, "epochs": 1},
        )
        arguments = [write_config(tmp_path / "config.toml", settings), tmp_path / f"run-{count}"]
        peaks.append(int(subprocess.check_output([sys.executable, "-c", PEAK, *arguments], timeout=600)))
    added_pixels = (3200 - 320) * 3 * 224 * 224
    assert peaks[1] - peaks[0] < added_pixels / 3


def test_files_are_indexed_like_pixels(tmp_path):
    files = load_dataset(str(clean_folder(tmp_path)), Reading(class_order="names", stream=True)).train.pixels
    rows = torch.tensor([3, 0, 3])
    assert loaded(files[rows]).equal(loaded(files)[rows])
    assert loaded(ImageFiles.from_tensors(**files[2:5].as_tensors())).equal(loaded(files)[2:5])

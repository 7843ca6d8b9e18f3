"""Data as people save it."""

import struct
import urllib.error
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from sklearn.datasets import load_digits

import splitaudit
from splitaudit_core.data.images.pixels import conform
from splitaudit_core.data.sources import Reading, load_dataset, load_images

IMAGES = np.random.default_rng(0).integers(0, 256, (30, 6, 5, 3), dtype=np.uint8)
LABELS = np.arange(30) % 3


def saved(path, images=IMAGES, labels=LABELS, keys=("x_train", "y_train", "x_test", "y_test")):
    np.savez(path / "data.npz", **dict(zip(keys, (images[:20], labels[:20], images[20:], labels[20:]), strict=False)))
    return str(path / "data.npz")


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"images": IMAGES.transpose(0, 3, 1, 2)},
        {"images": IMAGES / 255},
        {"images": (IMAGES / 255).astype(np.float16)},
        {"images": IMAGES.astype(np.float32)},
        {"images": np.asfortranarray(IMAGES.astype(">i8"))},
        {"labels": LABELS[:, None].astype(np.uint8)},
        {"labels": LABELS + 1.0},
        {"labels": np.eye(3)[LABELS]},
        {"labels": np.array(["ant", "bee", "cat"])[LABELS]},
        {"keys": ("X_train", "Y_train", "X_test", "Y_test")},
        {"keys": ("train_images", "train_labels", "test_images", "test_labels")},
    ],
)
def test_every_form_reads_as_the_clean_file(tmp_path, form):
    dataset = load_dataset(saved(tmp_path, **form))
    pixels, labels = (
        torch.cat([dataset.train.data, dataset.test.data]),
        torch.cat([dataset.train.labels, dataset.test.labels]),
    )
    torch.testing.assert_close(pixels, torch.from_numpy(IMAGES).permute(0, 3, 1, 2))
    assert (labels.tolist(), len(dataset.test), dataset.classes) == (LABELS.tolist(), 10, 3)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"images": IMAGES / 127.5 - 1}, "before normalisation"),
        ({"images": IMAGES / 100}, "before normalisation"),
        ({"images": IMAGES * np.nan}, "NaN"),
        ({"images": IMAGES.reshape(30, -1)}, "must be numbers shaped"),
        ({"images": IMAGES[:, :3]}, "second or last axis"),
        ({"images": IMAGES.astype(object)}, "cannot read"),
        ({"labels": LABELS[:25]}, "one label for each of 10 rows"),
        ({"labels": LABELS + 0.5}, "whole numbers or names"),
        ({"labels": LABELS * 0}, "only one class"),
        ({"labels": LABELS - 1}, "the label -1"),
        ({"labels": LABELS * 10**9}, "the limit is"),
        ({"labels": LABELS + (np.arange(30) >= 20)}, "label their classes differently"),
        ({"keys": ("a", "b")}, "has no x_train; it holds: a, b"),
        ({"keys": ("x_train", "y_train", "x_test")}, "has no y_test"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, form, message):
    with pytest.raises(splitaudit.InputError, match=message):
        load_dataset(saved(tmp_path, **form), Reading(kind="images"))


def test_a_test_set_is_held_out_where_there_is_none_and_no_attacker_gets_it(tmp_path):
    dataset = load_dataset(source := saved(tmp_path, keys=("x", "y")))
    assert (len(dataset.train), len(dataset.test)) == (16, 4)
    assert len(torch.cat([dataset.train.data, dataset.test.data]).unique(dim=0)) == 20
    assert torch.equal(load_images(source), dataset.train.data)


def with_parts(path, **rows):
    """Each named array holds the images or the labels of its rows."""
    kinds = {name: IMAGES if "x" in name.lower() or "images" in name else np.arange(30) // 2 % 3 for name in rows}
    np.savez(path / "parts.npz", **{name: kinds[name][own] for name, own in rows.items()})
    return str(path / "parts.npz")


A, B, C = slice(0, 10), slice(10, 20), slice(20, 30)


@pytest.mark.parametrize(
    "rows",
    [
        {"x_train": A, "y_train": A, "x_val": B, "y_val": B, "x_test": C},
        {"x_train": A, "y_train": A, "x_val": B, "y_val": B, "y_test": C},
        {"x_train": A, "y_train": A, "x_val": C, "y_val": C, "test_images": B, "test_labels": B},
        {"train_images": A, "train_labels": A, "X_valid": B, "y_valid": B, "test_images": C},
        {"x_train": A, "train_labels": A, "y": C, "x_test": B, "y_test": B, "x_val": C},
        {"x": A, "y": A, "labels": slice(3), "y_train": C, "x_test": B, "y_test": B},
    ],
)
def test_images_get_the_labels_of_their_own_part(tmp_path, rows):
    dataset = load_dataset(source := with_parts(tmp_path, **rows))
    for found, own in ((dataset.train, A), (dataset.test, B)):
        assert np.array_equal(found.data.permute(0, 2, 3, 1), IMAGES[own])
        assert np.array_equal(found.labels, np.arange(30)[own] // 2 % 3)
    assert load_images(source).equal(dataset.train.data)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"x_train": A, "y_train": A, "x_test": B, "y_val": C}, "no y_test to go with x_test"),
        ({"x_train": A, "y_train": A, "x_val": B, "y_test": C}, "no x_test to go with y_test"),
        ({"x_train": A, "x": B, "y": B}, "no y_train to go with x_train"),
        ({"x": A, "y_train": B}, "no y to go with x"),
        ({"x": A, "y": A, "labels": B}, "either y or labels could be the labels"),
        ({"x_train": A, "X_train": B, "y_train": A}, "either x_train or X_train could be the images"),
    ],
)
def test_a_doubtful_pair_is_refused(tmp_path, rows, message):
    with pytest.raises(splitaudit.InputError, match=message):
        load_dataset(with_parts(tmp_path, **rows))


@pytest.fixture
def mnist(monkeypatch, tmp_path):
    """The training images of a small copy in torchvision's own files."""
    images = np.random.default_rng(0).integers(0, 256, (30, 28, 28), dtype=np.uint8)
    (raw := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for part in ("train", "t10k"):
        (raw / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, 30, 28, 28) + images.tobytes())
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 30) + bytes(LABELS.tolist()))
    monkeypatch.setenv("SPLITAUDIT_DATA", str(tmp_path))
    return torch.from_numpy(images)[:, None]


@pytest.mark.parametrize("channels", [None, 1, 3])
def test_a_named_set_at_its_own_size_has_its_own_pixels(mnist, channels):
    found = load_dataset("mnist", Reading((28, 28), channels)).train.data
    assert found.equal(mnist.expand(-1, channels or 3, -1, -1))
    digits = load_dataset("digits", Reading((8, 8), channels))
    originals = torch.from_numpy(load_digits().images * 255 / 16).round().byte()
    assert torch.cat([digits.train.data, digits.test.data])[:, 0].unique(dim=0).equal(originals.unique(dim=0))


@pytest.mark.parametrize("size", [None, (20, 20), (28, 28), (48, 40)])
def test_a_named_set_is_resampled_once_for_victim_and_attacker(mnist, size):
    expected = conform(mnist, shape := (3, *(size or (32, 32))))
    assert load_dataset("mnist", Reading(size)).train.data.equal(expected)
    assert conform(load_images("mnist", Reading(size)), shape).equal(expected)


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_a_failed_download_names_the_alternatives(monkeypatch, tmp_path, name):
    def offline(*arguments, **options):
        raise urllib.error.URLError("no route")

    monkeypatch.setenv("SPLITAUDIT_DATA", str(tmp_path))
    monkeypatch.setattr("urllib.request.urlopen", offline)
    with pytest.raises(splitaudit.InputError, match=rf'could not download {name}.*no route.*\.npz.*"digits"'):
        load_dataset(name)


def test_cifar_by_name_keeps_torchvisions_split(monkeypatch):
    def cifar(root, train, download):
        rows = slice(0, 20) if train else slice(20, 30)
        return SimpleNamespace(data=IMAGES[rows], targets=LABELS[rows].tolist())

    monkeypatch.setattr(torchvision.datasets, "CIFAR10", cifar)
    dataset = load_dataset("cifar10")
    assert (dataset.shape, len(dataset.train), dataset.test.labels.tolist()) == ((3, 6, 5), 20, LABELS[20:].tolist())

"""Data as people save it, and as `prepare` shares it out."""

import urllib.error
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import load_file

import splitaudit
from splitaudit_core.data.images import augment
from splitaudit_core.data.sources import load_dataset, load_images
from splitaudit_core.settings import ImageFormat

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
        torch.cat([dataset.train.pixels, dataset.test.pixels]),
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
        ({"labels": LABELS[:25]}, "one label for each of 10 images"),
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
        load_dataset(saved(tmp_path, **form))


def test_a_test_set_is_held_out_where_there_is_none_and_no_attacker_gets_it(tmp_path):
    dataset = load_dataset(source := saved(tmp_path, keys=("x", "y")))
    assert (len(dataset.train), len(dataset.test)) == (16, 4)
    assert len(torch.cat([dataset.train.pixels, dataset.test.pixels]).unique(dim=0)) == 20
    assert torch.equal(load_images(source), dataset.train.pixels)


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


def test_shards_are_disjoint_and_complete_and_attackers_hold_only_their_samples(config, inputs, tmp_path):
    attacks = [{"name": "train", "samples": 40}, {"name": "gan", "samples": 40}]
    run = splitaudit.prepare(config(training={"clients": 7}, attack=attacks), tmp_path / "run")

    def rows(*paths):
        return sorted(image.numpy().tobytes() for path in paths for image in load_file(path)["pixels"])

    training_set = sorted(image.tobytes() for image in np.load(inputs / "digits.npz")["x_train"])
    assert rows(*run.glob("client-*/data.safetensors")) == training_set
    samples = rows(run / "attacker-train" / "data.safetensors")
    assert len(samples) == 40
    assert set(samples) <= set(training_set)
    assert not list((run / "attacker-gan").glob("*.safetensors"))
    assert "gan does not use attack.samples" in (run / "run.json").read_text()


def test_augmentation_shifts_and_mirrors_each_image_by_its_own_draw():
    image = torch.arange(1, 129, dtype=torch.uint8).view(2, 8, 8)
    image_format = ImageFormat(shape=(2, 8, 8), mean=(0, 0), std=(1, 1), augment=("crop", "flip"))
    views = (
        (augment(image.expand(400, -1, -1, -1), image_format, torch.Generator().manual_seed(0)) * 255).round().byte()
    )
    padded = torch.nn.functional.pad(image, (1, 1, 1, 1))
    crops = torch.stack([padded[:, top : top + 8, left : left + 8] for top in range(3) for left in range(3)])
    assert torch.equal(views.unique(dim=0), torch.cat([crops, crops.flip(3)]).unique(dim=0))


def test_rotation_keeps_the_centre_and_moves_the_edge():
    image = torch.rand(1, 1, 9, 9, generator=torch.Generator().manual_seed(0))
    image_format = ImageFormat(shape=(1, 9, 9), mean=(0,), std=(1,), augment=("rotate",))
    rotated = augment(image, image_format, torch.Generator().manual_seed(1))
    torch.testing.assert_close(rotated[..., 4, 4], image[..., 4, 4])
    assert not torch.allclose(rotated[..., 0, :], image[..., 0, :], atol=0.01)

"""What `prepare` shares out, and what it refuses."""

import numpy as np
import pytest
from safetensors.torch import load_file

import splitaudit
from samples import subset


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"attack": [{"name": "gm", "queries": 9}]}, r"attack\.gm needs at least 10 queries"),
        ({"attack": [{"name": "craft", "start_epoch": 1}], "training": {"mode": "scratch"}}, "lower its start_epoch"),
        ({"attack": [{"name": "train", "samples": 5000}]}, "the training set has 1440"),
        ({"model": {"server_layers": 5}}, "choose from 1 to 4"),
        ({"data": {"mean": [0.5, 0.5]}}, "the images have 1 channels"),
        ({"data": {"source": "cifar-10"}}, "one of: digits, cifar10, cifar100"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(config, tmp_path, tables, message):
    with pytest.raises(splitaudit.InputError, match=message):
        splitaudit.prepare(config(**tables), tmp_path / "run")
    assert not (tmp_path / "run").exists()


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


@pytest.mark.parametrize(
    ("entries", "pretrained", "message"),
    [
        ([{"name": "decoder", "epoch": 2}], False, r"must be below training\.epochs"),
        ([{"name": "decoder", "epoch": 0}], True, "is not trained in this run"),
        ([{"name": "decoder"}, {"name": "decoder", "level": "L0"}], False, "two inversions have the id"),
        ([{"name": "decoder", "level": "L4"}], False, r"inversion\.0\.level"),
    ],
)
def test_an_impossible_inversion_is_refused(config, frozen, tmp_path, entries, pretrained, message):
    with pytest.raises(splitaudit.InputError, match=message):
        splitaudit.prepare((frozen if pretrained else config)(inversion=entries), tmp_path / "run")


def test_a_tilde_is_the_home_folder(frozen, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    assert splitaudit.prepare(frozen(), "~/out") == tmp_path / "home" / "out"
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def test_an_empty_shard_is_refused_at_once(config, inputs, tmp_path):
    with pytest.raises(splitaudit.InputError, match=r"training\.clients is 3, but there are only 2"):
        splitaudit.prepare(config(data={"source": subset(inputs, tmp_path / "few.npz", 2)}), tmp_path / "run")

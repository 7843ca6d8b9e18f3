"""What the runs of a sweep share must never change a result."""

import pytest
from safetensors.torch import load_file, save_file

import splitaudit
from splitaudit.runs.folder import RunFolder
from splitaudit.sweeps import sharing
from splitaudit_core.runtime.metrics import MetricsLogger

TRAIN = {"name": "train", "fit": {"steps": 10}}


def victim_passes(out):
    tasks = [line.get("task") for folder in out.rglob("scorer") for line in MetricsLogger(folder).recorded()]
    return tasks.count("scoring the victim")


def test_cuts_share_the_victims_predictions_and_its_files(frozen, tmp_path, monkeypatch):
    monkeypatch.setattr(sharing, "LARGE_FILE", 1)
    settings = frozen(TRAIN, sweep={"grid": {"model.server_layers": [2, 3]}})
    results = splitaudit.sweep(settings, out := tmp_path / "sweep", progress=False)
    assert victim_passes(out) == 1
    first, second = (RunFolder(out / each.run) for each in results.outcomes)
    assert first.test_set.samefile(second.test_set)

    alone = splitaudit.run(frozen(TRAIN, model={"server_layers": 3}), tmp_path / "alone", progress=False)
    assert results.outcomes[1].fidelity == alone.attacks[0].fidelity
    assert load_file(second.predictions)["victim"].equal(load_file(RunFolder(tmp_path / "alone").predictions)["victim"])


@pytest.mark.parametrize("change", ["scores", "test set"])
def test_predictions_that_may_be_another_models_are_made_again(frozen, tmp_path, change):
    accuracy = splitaudit.run(frozen(), tmp_path, progress=False).victim.accuracy
    run = RunFolder(tmp_path)
    (path,) = run.known_predictions.iterdir()
    known = load_file(path)
    save_file({"first": known["first"] + 0.01 * (change == "scores"), "labels": 0 * known["labels"]}, path)
    if change == "test set":
        save_file(load_file(run.test_set), run.test_set, metadata={"edited": "yes"})
    assert splitaudit.score(tmp_path, progress=False).victim.accuracy == accuracy > 0.8


def test_an_inversion_of_a_frozen_victim_needs_only_the_clients_that_it_inverts(frozen, tmp_path):
    inversion = [{"name": "decoder", "level": "L0", "steps": 5, "images": 40}]
    settings = frozen(training={"clients": 4, "batch_size": 32}, inversion=inversion)
    results = splitaudit.run(settings, tmp_path, progress=False)
    assert results.inversions[0].images == 40
    assert sorted(path.parent.name for path in tmp_path.glob("client-*/data.safetensors")) == ["client-0", "client-1"]
    assert sorted(path.stem for path in tmp_path.glob("logs/client-*")) == ["client-0", "client-1"]

"""What the runs of a sweep share must never change a result."""

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_digits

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


def test_a_minimum_of_clients_cannot_be_added_to_a_run_that_has_data_for_fewer(frozen, tmp_path):
    settings = frozen(training={"clients": 4, "batch_size": 32}, inversion=[{"name": "decoder", "images": 8}])
    splitaudit.prepare(settings, tmp_path)
    with pytest.raises(splitaudit.InputError, match="only 1 of the clients"):
        splitaudit.run(settings, tmp_path, resume=True, overrides=["network.min_clients=2"])


def test_a_streamed_test_image_that_changes_is_predicted_again(frozen, tmp_path):
    digits = load_digits()
    for number in range(400):
        path = tmp_path / "images" / ("test" if number % 2 else "train") / str(digits.target[number]) / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((digits.images[number] * 255 / 16).astype("uint8")).save(path)
    settings = frozen(data={"source": str(tmp_path / "images"), "stream": True, "channels": 1})
    before = splitaudit.run(settings, tmp_path / "run", progress=False).victim.accuracy
    for path in tmp_path.glob("images/test/[89]/*.png"):  # None of these is in the first batch.
        Image.new("L", (8, 8)).save(path)
    assert splitaudit.score(tmp_path / "run", progress=False).victim.accuracy < before - 0.05

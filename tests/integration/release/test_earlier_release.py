"""Folders that release 0.1 wrote, made afresh by its own code from the project's history."""

import json
import os
import subprocess
import sys

import pytest
from safetensors.torch import load_file

import splitaudit
from manual import check_extending, results_in
from splitaudit.reports.folders import page_of
from support import MODELS, NO_TRIALS, PATIENCE, ROOT, address_of, command, identical, started, tiny_config

RELEASE = "2b58802"
PACKAGES = ("core", "server", "client", "attacker", "experiments")
TRACED = """
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(64, 32), nn.Linear(32, 32), nn.Linear(32, 10)
        nn.init.orthogonal_(self.second.weight)  # That release drew these again.

    def forward(self, images):
        return self.third(self.second(self.first(images.view(images.size(0), -1)).relu()).relu())


def build():
    return Net()
"""
# A full disk stops training at a known point, which a signal would not.
THREE_FOLDERS = """
from contextlib import suppress
from pathlib import Path

settings, folder = {settings!r}, Path({folder!r})
splitaudit.run(settings, folder / "finished", progress=False)
splitaudit.prepare(settings, folder / "prepared")
run = splitaudit.prepare(settings, folder / "interrupted")
(checkpoints := run / "server" / "checkpoints" / "training").mkdir(parents=True)
(checkpoints / ".epoch-0003.safetensors.partial").symlink_to("/dev/full")
with suppress(splitaudit.RunError):
    splitaudit.run(settings, run, resume=True, progress=False)
"""


def from_history(*words):
    done = subprocess.run(["git", *words], cwd=ROOT, capture_output=True)
    if done.returncode:
        pytest.skip("needs the project's git history")
    return done.stdout


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Calls a function of that release's API, in a process of its own."""
    code = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", code], input=from_history("archive", RELEASE, *PACKAGES), check=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(code / each) for each in PACKAGES)}

    def call(*calls):
        script = ["import splitaudit", f"assert splitaudit.__file__.startswith({str(code)!r})", *calls]
        subprocess.run([sys.executable, "-c", "\n".join(script)], env=environment, check=True)

    return call


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The small network's name, in a file whose imports suit that release as well as this one."""
    path = tmp_path_factory.mktemp("models") / "models.py"
    path.write_text(MODELS.read_text().replace("from splitaudit_core.models.builtin.vgg import vgg11", ""))
    return f"{path}:small"


@pytest.fixture(scope="module")
def defended(released, small, inputs, tmp_path_factory):
    """A config, and three of that release's folders for it: finished, interrupted in its third epoch, and prepared."""
    settings = tiny_config(
        inputs,
        model={"name": small},
        training={"clients": 2, "epochs": 4, "momentum": 0.9},
        compute={"clients_per_process": 2},
        # With no threshold, the rival's weights bear on every step.
        defence=[{"name": "guard"}, {"name": "ressfl", "warm_up_steps": 5, "threshold": 0}],
        attack=[{"name": "softtrain", "queries": 1000, "fit": {"steps": 100}}],
        assessment=NO_TRIALS,
    )
    folder = tmp_path_factory.mktemp("defended")
    released(THREE_FOLDERS.format(settings=settings, folder=str(folder)))
    return settings, folder


@pytest.mark.slow
def test_its_runs_are_reported_scored_and_resumed(released, config, tmp_path):
    (tmp_path / "model.py").write_text(TRACED)
    settings = config(
        model={"name": f"{tmp_path / 'model.py'}:build", "server_layers": 2},
        training={"mode": "scratch", "clients": 1, "epochs": 3},
        attack=[{"name": "probe", "queries": 640, "fit": {"steps": 50}}, {"name": "train", "data": "digits"}],
        inversion=[{"name": "decoder", "level": "L0", "steps": 20}],
        defence=[{"name": "l1"}],
        assessment=NO_TRIALS,
    )
    finished, prepared = tmp_path / "finished", tmp_path / "prepared"
    released(f"splitaudit.run({settings!r}, {str(finished)!r})", f"splitaudit.prepare({settings!r}, {str(prepared)!r})")
    old = json.loads((finished / "results.json").read_text())

    assert "does not use attack.data" in splitaudit.report(finished).read_text()
    scored, resumed = splitaudit.score(finished), splitaudit.run(settings, finished, resume=True)
    for results in (scored, resumed):
        assert [each.fidelity for each in results.attacks] == [each["fidelity"] for each in old["attacks"]]
        assert [each.mse for each in results.inversions] == pytest.approx([each["mse"] for each in old["inversions"]])
        assert set(results.warnings) == set(old["warnings"])
    assert splitaudit.run(settings, prepared, resume=True).complete
    assert identical(prepared / "victim.safetensors", finished / "victim.safetensors")
    with pytest.raises(splitaudit.InputError, match="public_weights"):
        overrides = [f"model.public_weights={finished / 'victim.safetensors'}"]
        splitaudit.run(settings, prepared, resume=True, overrides=overrides)
    (tmp_path / "model.py").write_text(TRACED.replace(".relu()", ".tanh()"))
    with pytest.raises(splitaudit.InputError, match=r"model\.name has other contents"):
        splitaudit.run(settings, prepared, resume=True)


def test_layers_that_its_python_compiled_are_built_again(released, config, tmp_path):
    (source := tmp_path / "model.py").write_text(TRACED)
    settings = config(
        model={"name": f"{source}:build", "server_layers": 2},
        training={"clients": 1},
        attack=[{"name": "train", "fit": {"steps": 50}}],
    )
    run = tmp_path / "run"
    released(f"splitaudit.run({settings!r}, {str(run)!r})")
    (old,) = results_in(run)["attacks"]

    def as_from_another_python():
        for path in run.rglob("layout.pickle"):
            path.write_bytes(b"3.11\ncloudpickle, and bytecode that this Python cannot run")

    as_from_another_python()
    source.write_text(TRACED.replace(".relu()", ".tanh()"))
    with pytest.raises(splitaudit.InputError, match=r"compiled for Python 3\.11.*model\.py:build has changed"):
        splitaudit.score(run, progress=False)
    source.write_text(TRACED)
    assert splitaudit.score(run, progress=False).attacks[0].fidelity == old["fidelity"]
    as_from_another_python()
    assert splitaudit.run(settings, run, resume=True, progress=False).complete


@pytest.mark.slow
def test_its_audits_keep_their_verdicts(released, frozen, small, tmp_path):
    settings = frozen(model={"name": small}, audit={"cuts": [3], "queries": 1000})
    released(f"splitaudit.audit({settings!r}, {str(tmp_path)!r}, quick=True)")
    old = (tmp_path / "audit.csv").read_text(encoding="utf-8-sig").splitlines()[1].split(",")
    splitaudit.report(tmp_path)
    new = (tmp_path / "audit.csv").read_text(encoding="utf-8-sig").splitlines()[1].split(",")
    assert new == [*old[:3], "", "", *old[3:]], "it had no gain and no outsider"
    page = page_of(tmp_path)
    assert page.verdict[0].startswith("Your setting, N=3 with no defence, is unsafe: the model is copied")
    assert "The limits: fidelity of at most 80.0% for" in page.verdict[2]
    (curve,) = (chart for chart in page.charts if chart.file == "fidelity-by-queries")
    assert [queries for queries, _, _ in curve.lines["N=3"]] == [100, 1000]


def test_its_interrupted_training_resumes_to_its_own_victim(defended):
    settings, folder = defended
    run, finished = folder / "interrupted", folder / "finished"
    assert [path.name for path in (run / "server").glob("checkpoints/training/*")] == ["epoch-0002.safetensors"]
    for party, sections in (("server", {"model", "velocity", "guard"}), ("client-0", {"velocity", "shield"})):
        saved = load_file(run / party / "checkpoints" / "training" / "epoch-0002.safetensors")
        assert {name.partition("/")[0] for name, value in saved.items() if value.any()} == sections

    results = splitaudit.run(settings, run, resume=True, progress=False)
    assert results.complete
    lines = map(json.loads, (run / "server" / "metrics.jsonl").read_text().splitlines())
    epochs = [line["epoch"] for line in lines if line.get("session") == "training"]
    assert epochs == [1, 2, 3, 4], "starting afresh would give the same victim too"
    assert identical(run / "victim.safetensors", finished / "victim.safetensors")
    # A guard that doubts nobody leaves no trace in the victim, but one that forgot its state would count afresh.
    assert results.guard.batches == results_in(finished)["guard"]["batches"] > 0


def test_its_prepared_folder_works_with_parties_started_by_hand(defended):
    _, folder = defended
    run, finished = folder / "prepared", folder / "finished"
    with started("server", run / "server", "--listen", "127.0.0.1:0") as server:
        address = "--server", address_of(run)
        with (
            started("client", run / "client-0", run / "client-1", *address) as clients,
            started("attack", run / "attacker-softtrain", *address) as attacker,
        ):
            for party in (clients, attacker, server):
                _, errors = party.communicate(timeout=PATIENCE)
                assert party.returncode == 0, errors
    done = command("score", run)
    assert done.returncode == 0, done.stderr

    assert identical(run / "victim.safetensors", finished / "victim.safetensors")
    new, old = results_in(run), results_in(finished)
    assert new["victim"]["accuracy"] == old["victim"]["accuracy"] > 0.7
    (attack,) = new["attacks"]
    assert (attack["status"], attack["queries"]) == ("done", old["attacks"][0]["queries"])
    assert attack["fidelity"] > 0.7


@pytest.mark.slow
def test_its_examples_of_extending_work_unchanged(tmp_path):
    (page := tmp_path / "extending.md").write_bytes(from_history("show", f"{RELEASE}:docs/extending.md"))
    check_extending(page, tmp_path)


def test_its_gm_resumes_under_the_fit_that_it_began_with(released, small, frozen, tmp_path):
    settings = frozen({"name": "gm", "queries": 100, "fit": {"steps": 3}}, model={"name": small})
    released(f"splitaudit.prepare({settings!r}, {str(tmp_path)!r})")
    assert splitaudit.run(settings, tmp_path, resume=True, progress=False).complete
    with pytest.raises(splitaudit.InputError, match=r"fit\.steps was 3 and is now 4"):
        splitaudit.run(settings, tmp_path, resume=True, overrides=["attack.gm.fit.steps=4"])

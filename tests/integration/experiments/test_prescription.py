"""An audit of a config with no defence finds one, and what it writes can be used as it is."""

import json
import shutil
import tomllib

import pytest

import splitaudit
from samples import public_file
from splitaudit.audits.prescribing import prescriber, trial
from splitaudit.audits.prescribing.candidates import Leaks, candidates_for
from splitaudit.audits.prescribing.configs import for_training
from splitaudit.audits.runner import Audit, Launcher
from splitaudit.config.loading import ConfigTables
from splitaudit.runs.deadline import OutOfTime
from splitaudit.runs.folder import RunPlan
from splitaudit.runs.prepare import Preparation
from splitaudit.sweeps.runner import Sweep
from splitaudit_core.errors import RunError
from support import command, identical, read_csv, write_config

ONLY_THEFT = {"min_inversion_mse": 0, "max_inversion_ssim": 1}
WIDE = """
from torch import nn


def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 64), nn.ReLU(), nn.Linear(64, 10))
"""


@pytest.fixture
def settings(config, tmp_path):
    """Its first layer is as good at random as it is trained, so a server need answer nothing."""
    (tmp_path / "wide.py").write_text(WIDE)
    limits = {"cuts": [2], "samples": 20, "queries": 1000, "max_accuracy_lost": 0.05, **ONLY_THEFT}
    found = config(data={"augment": []}, training={"clients": 1, "epochs": 12}, audit=limits)
    return found | {"model": {"name": f"{tmp_path / 'wide.py'}:build"}}


@pytest.mark.slow
@pytest.mark.long
def test_a_prescription_passes_twice_and_its_files_work_anywhere(settings, tmp_path, monkeypatch):
    file, out = write_config(tmp_path / "audit.toml", settings), tmp_path / "audit"
    done = command("audit", file, "--out", out, "--check")
    assert done.returncode == 0, done.stdout + done.stderr
    output, results = " ".join(done.stdout.split()), json.loads((out / "results.json").read_text())
    assert output.startswith("With the last 2 layers on the server and no defence, your model can be copied")
    assert "its config is prescription/config.toml" in output
    assert 'class="verdict unsafe"' in (out / "report.html").read_text(), "the model as it was given is still unsafe"
    plain, *tried = results["settings"]
    best = results["settings"][results["prescription"]["setting"]]
    assert (plain["verdict"], best["verdict"], best["gain"] < 0.5) == ("unsafe", "meets the limits", True)
    assert [each["verdict"] for each in tried if each is not best] == ["unsafe"], "one epoch of a decoy is too much"
    assert [each["name"] for each in best["attacks"] if not each["effort"]].count("train") == 2
    assert len(read_csv(out / "audit.csv")) == 1 + len(tried)

    # The files need nothing else in the folder, and are what the second audit judged.
    (out / "prescription").rename(moved := tmp_path / "moved")
    written = tomllib.loads((moved / "config.toml").read_text())
    assert (written["seed"], written["defence"]) == (1, [{"name": "decoy", "epochs": 0}])
    runs = set(out.glob("runs/*/*"))
    again = splitaudit.audit(moved / "config.toml", out, progress=False)
    assert (again.verdict, again.prescription, set(out.glob("runs/*/*"))) == ("meets the limits", None, runs)
    used = splitaudit.run(moved / "config.toml", tmp_path / "run", overrides=["assessment.cost=false"], progress=False)
    assert used.victim.accuracy == best["victim_accuracy"]
    assert identical(tmp_path / "run" / "victim.safetensors", moved / "weights.safetensors")

    own = splitaudit.audit(file, out, overrides=["model.server_layers=2"], progress=False)
    assert (own.verdict, own.recommended) == ("unsafe", [own.prescribed]), "a check is of the setting that is named"

    strict = splitaudit.audit(file, out, overrides=["audit.max_accuracy_lost=0"], progress=False)
    assert (strict.verdict, strict.prescription, strict.candidates[0].verdict) == ("unsafe", None, "too costly")

    def run_out(tables):
        raise OutOfTime

    monkeypatch.setattr(trial.configs, "reseeded", run_out)
    short = splitaudit.audit(file, out, progress=False)
    assert (short.verdict, short.prescription, short.stopped_by) == ("unsafe", None, "time")
    assert short.candidates[-1].reasons == [trial.UNCHECKED]

    complete = Sweep._complete

    def fail_under_the_new_seed(sweep, group, *others):
        if group.config.seed:
            raise RunError("it diverged")
        complete(sweep, group, *others)

    monkeypatch.undo()
    monkeypatch.setattr(prescriber, "MOST_CANDIDATES", 2)
    monkeypatch.setattr(Sweep, "_complete", fail_under_the_new_seed)
    for run in out.glob("runs/*/*"):
        if RunPlan.read(run).config.seed:
            shutil.rmtree(run)
    failed = splitaudit.audit(file, out, progress=False)
    assert (failed.prescription, trial.FAILED in failed.candidates[-1].reasons) == (None, True)


@pytest.mark.slow
def test_no_defence_is_trained_while_none_could_pass(frozen, tmp_path):
    settings = frozen(audit={"cuts": [3], "samples": 20, "queries": 1000, **ONLY_THEFT})
    results = splitaudit.audit(settings, tmp_path, progress=False)
    assert (results.verdict, results.candidates, "model.public_weights" in results.obstacle) == ("unsafe", [], True)
    assert "No defence can be shown to work until this is settled" in (tmp_path / "report.html").read_text()


def test_a_candidate_whose_client_half_leaks_is_trained_from_the_public_weights(frozen, trained_weights, tmp_path):
    public_file(public := tmp_path / "public.safetensors", 20)
    audit = Audit(ConfigTables.read(frozen(model={"public_weights": str(public)}), ()), Launcher(tmp_path / "audit"))
    (plain, *_), modality = audit.judged(), audit.suite.model_cuts.modality
    starts = {}
    for again in (False, True):
        candidate = candidates_for([Leaks(2, (32,), stolen=True, exposed=False, from_public=again)], modality, 2)[0]
        training = for_training(trial.Trial(candidate, audit, plain, 1).tables)
        resolved = Preparation(training).config
        starts[resolved.model.weights, resolved.model.start_from] = resolved.data.mean
    assert list(starts) == [(str(trained_weights), None), (None, str(public))]
    assert len(set(starts.values())) == 1

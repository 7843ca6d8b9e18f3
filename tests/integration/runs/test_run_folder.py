"""A run's folder is private, reading it runs nothing, and its figures are never stale."""

import json
import os
import re
import stat

import pytest

import splitaudit
from models import digits
from splitaudit.runs import prepare as preparation
from splitaudit.runs import reopen
from splitaudit.runs.folder import RunPlan
from splitaudit.sweeps import planning
from support import NO_TRIALS, attack_in_threads, command

TRAIN = {"name": "train", "fit": {"steps": 2}}
MARKING = """
import os
from pathlib import Path

from splitaudit import Defence

if "MARK" in os.environ:
    Path(os.environ["MARK"]).touch()


class Same(Defence):
    def answer(self, gradient):
        return gradient
"""


@pytest.mark.parametrize("function", [splitaudit.prepare, splitaudit.sweep], ids=["prepare", "sweep"])
@pytest.mark.parametrize("exists", [False, True])
def test_the_folder_is_its_owners_alone(frozen, tmp_path, function, exists):
    if exists:
        (tmp_path / "out").mkdir(0o755)
    function(frozen(), tmp_path / "out")
    assert stat.S_IMODE((tmp_path / "out").stat().st_mode) == 0o700


@pytest.mark.parametrize(
    "function", [splitaudit.run, splitaudit.sweep, splitaudit.audit], ids=lambda each: each.__name__
)
def test_a_folder_that_cannot_be_written_is_bad_input(frozen, tmp_path, monkeypatch, function):
    (tmp_path / "file").touch()
    with pytest.raises(splitaudit.InputError, match="cannot write to"):
        function(frozen(), tmp_path / "file" / "out", progress=False)
    (tmp_path / "out").mkdir(0o500)
    monkeypatch.setattr(os, "access", lambda path, mode, **_: not mode & os.W_OK)  # Root may write anywhere.
    with pytest.raises(splitaudit.InputError, match="read-only"):
        function(frozen(), tmp_path / "out", progress=False)


def test_a_report_runs_no_code_deletes_only_its_own_charts_and_embeds_only_its_own_files(frozen, tmp_path):
    (own := tmp_path / "own.py").write_text(MARKING)
    attack_in_threads(frozen(TRAIN, defence=[{"name": f"{own}:Same"}], assessment=NO_TRIALS), run := tmp_path / "run")
    (run / "charts" / "mine.png").write_bytes(b"mine")
    (tmp_path / "secret").write_bytes(b"secret")
    results = json.loads((run / "results.json").read_text())
    inversion = {"id": "d", "name": "decoder", "status": "done", "epoch": None, "mse": 0.1, "picture": "../secret"}
    (run / "results.json").write_text(json.dumps(results | {"attacks": [], "inversions": [inversion]}))
    assert (run / "charts" / "fidelity-by-queries.png").exists()

    done = command("report", run, env=os.environ | {"MARK": str(tmp_path / "mark")})
    assert done.returncode == 0, done.stderr
    assert not (tmp_path / "mark").exists()
    assert (run / "charts" / "mine.png").read_bytes() == b"mine"
    assert not (run / "charts" / "fidelity-by-queries.png").exists()
    assert "c2VjcmV0" not in (run / "report.html").read_text()


def test_changed_attack_code_is_never_answered_with_old_figures(frozen, tmp_path, monkeypatch):
    def attack():
        (outcome,) = splitaudit.sweep(frozen(TRAIN), tmp_path / "sweep", progress=False).outcomes
        splitaudit.run(frozen(TRAIN), tmp_path / "run", resume=True, progress=False)
        return outcome.run, (tmp_path / "run" / "attacker-train" / "surrogate.safetensors").stat().st_mtime_ns

    first = attack()
    assert attack() == first
    for module in (planning, preparation, reopen):
        monkeypatch.setattr(module, "code_digest", lambda: "edited")
    assert all(now != before for now, before in zip(attack(), first, strict=True))


def test_a_runs_report_is_one_offline_file_with_the_verdict_first(frozen, tmp_path):
    attacks = attack_in_threads(frozen({"name": "train", "fit": {"steps": 60}}), tmp_path)
    html = (tmp_path / "report.html").read_text()
    assert html.index(f"{attacks['train'].fidelity:.1%} of test images") < html.index("<img") < html.index("<table")
    assert {source[:14] for source in re.findall(r'(?:src|href)="([^"]*)"', html)} == {"data:image/png"}
    assert "train" in (tmp_path / "attacks.csv").read_text(encoding="utf-8-sig")


def test_results_are_short_at_the_prompt_and_their_stolen_model_loads(frozen, inputs, tmp_path):
    attack_in_threads(frozen({"name": "train", "fit": {"steps": 60}}), tmp_path)
    results = splitaudit.score(tmp_path, progress=False)
    assert repr(results).endswith(f"train at {results.attacks[0].fidelity:.1%} fidelity>")
    assert len(repr(results)) < 100
    assert "&lt;table&gt;" in results._repr_html_()

    images, labels = digits(inputs, "test")
    modality = RunPlan.read(tmp_path).architecture.modality
    predicted = splitaudit.load_surrogate(tmp_path)(modality.prepare(images)).argmax(1)
    assert (predicted == labels).float().mean() == pytest.approx(results.attacks[0].accuracy)
    with pytest.raises(splitaudit.InputError, match="It has: train at N=3"):
        splitaudit.load_surrogate(tmp_path, "probe")

"""Folders that release 0.1 wrote, made afresh by its own code from the project's history."""

import json
import os
import subprocess
import sys

import pytest

import splitaudit
from splitaudit.reports.folders import page_of
from support import MODELS, NO_TRIALS, ROOT, identical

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


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Calls a function of that release's API, in a process of its own."""
    code = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE, *PACKAGES], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the project's git history")
    subprocess.run(["tar", "-x", "-C", code], input=archive.stdout, check=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(code / each) for each in PACKAGES)}

    def call(*calls):
        script = ["import splitaudit", f"assert splitaudit.__file__.startswith({str(code)!r})", *calls]
        subprocess.run([sys.executable, "-c", "\n".join(script)], env=environment, check=True)

    return call


@pytest.mark.long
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


@pytest.mark.long
def test_its_audits_keep_their_verdicts(released, frozen, tmp_path, tmp_path_factory):
    (models := tmp_path_factory.mktemp("models") / "models.py").write_text(MODELS.read_text().replace(".builtin", ""))
    settings = frozen(model={"name": f"{models}:small"}, audit={"cuts": [3], "queries": 1000})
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

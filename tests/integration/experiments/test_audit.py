"""Whole audits."""

import csv
import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

import models
import splitaudit
from splitaudit.audits import controls
from support import command, write_config

WHOLE_AUDIT_SECONDS = 2400  # It only catches a hang. A pass waits for full decoders, which take minutes each.
ANY_IMAGES = "audit.min_inversion_mse=0", "audit.max_inversion_ssim=1"
SCRAMBLE = """
import torch

from splitaudit import Defence


class Scramble(Defence):
    def answer(self, gradient):
        return gradient.std() * torch.randn_like(gradient)
"""


def audited(file, out, *overrides, flags=("--check",)):
    """The command's exit status, its output, and the config's own setting as results.json has it."""
    settings = (word for each in overrides for word in ("--set", each))
    done = command("audit", file, "--out", out, *flags, *settings, timeout=WHOLE_AUDIT_SECONDS)
    assert done.returncode != 2, done.stderr
    results = json.loads((out / "results.json").read_text())
    own = None if results["own"] is None else results["settings"][results["own"]]
    return done.returncode, " ".join(done.stdout.split()), own


def test_a_quick_audit_finds_an_unsafe_cut_and_reports_it(frozen, inputs, tmp_path):
    settings = frozen(audit={"cuts": [3], "samples": 20}, model={"public_weights": "none"})
    file, out = write_config(tmp_path / "audit.toml", settings), tmp_path / "audit"
    done = command("audit", file, "--out", out, "--quick", "--max-fidelity", "0.8")
    assert done.returncode == 3, done.stderr
    assert "takes about" in done.stderr.splitlines()[0]
    assert done.stdout.startswith("With the last 3 layers on the server and no defence, the clients' images can be")
    assert "Your setting, N=3 with no defence, is unsafe" in done.stdout
    assert "audit-" not in done.stdout
    (row,) = csv.DictReader((out / "audit.csv").read_text(encoding="utf-8-sig").splitlines())
    assert float(row["training_images"]) >= float(row["no_data"]) > 0.8 > float(row["outsider"])
    assert float(row["gain"]) > 0.8
    assert int(row["step_bytes"]) == 2 * 4 * 32 * 32 * 4 * 4
    report = (out / "report.html").read_text()
    assert report.count("data:image/png") >= 5
    assert "Computed on the CPU." in report
    stolen, (images, labels) = splitaudit.load_surrogate(out, "audit-probe"), models.digits(inputs, "test")
    assert (stolen((images - images.mean()) / images.std()).argmax(1) == labels).float().mean() > 0.8

    status, output, _ = audited(file, out, *ANY_IMAGES, "audit.max_gain=1", flags=("--quick", "--max-fidelity", "1"))
    assert status == 4
    assert "No setting was shown to meet your limits" in output
    shutil.move(out, moved := tmp_path / "moved")
    (moved / "report.html").unlink()
    assert splitaudit.report(moved).read_text().count("data:image/png") == report.count("data:image/png")


@pytest.mark.slow
@pytest.mark.long
def test_whole_audits_end_in_each_verdict_and_each_exit_status(config, tmp_path, monkeypatch):
    """The server answers with pure noise, which stops every query and teaches the clients nothing."""
    model, training = {"name": "deep_without_batch_norm", "server_layers": 2}, {"clients": 1, "epochs": 8}
    plain = config(model=model, training=training, data={"augment": []})
    splitaudit.run(plain, tmp_path / "victim", progress=False)
    (tmp_path / "scramble.py").write_text(SCRAMBLE)
    plain["model"] |= {"weights": str(tmp_path / "victim" / "victim.safetensors")}
    audit = {"cuts": [2], "queries": 2000, "samples": 20, "attacker": "no-data"}
    settings = plain | {"audit": audit, "defence": [{"name": "scramble.py:Scramble"}]}
    file, out = write_config(tmp_path / "audit.toml", settings), tmp_path / "audit"
    named, any_cost = "model.public_weights=none", "audit.max_accuracy_lost=1"
    lenient = named, any_cost, "audit.min_inversion_mse=0.001", "audit.max_inversion_ssim=1"

    status, output, own = audited(file, out, *lenient)
    assert (status, own["verdict"], own["reasons"]) == (0, "meets the limits", []), output
    assert "Use N=2 with Scramble" in output
    assert "N=2 with no defence is unsafe: a copy has a gain of" in output
    assert own["gain"] < 0.25
    assert {each["name"]: each["share"] >= each["needed"] for each in own["controls"]} == dict.fromkeys(
        ("probe", "adaptive", "decoder"), True
    )

    status, _, own = audited(file, out, *lenient, "audit.max_accuracy_lost=0.02")
    assert (status, own["verdict"], own["accuracy_lost"] > 0.02) == (3, "too costly", True)

    status, _, own = audited(file, out, *lenient, "audit.attacker=training-images", "audit.max_gain=0.1")
    assert (status, own["verdict"]) == (3, "unsafe"), "no server can lower the floor"
    assert own["floor"] > own["outsider"] > 0.3

    status, _, own = audited(file, out, *lenient[1:])
    (reason,) = own["reasons"]
    assert (status, own["verdict"], "model.public_weights" in reason) == (4, "undecided", True)

    broken = settings | {"attack": [{"name": "train", "fit": {"learning_rate": 1e30, "steps": 60}}]}
    status, _, own = audited(write_config(tmp_path / "broken.toml", broken), out, *lenient, flags=())
    assert (status, own["verdict"]) == (1, "undecided")

    del settings["model"]["server_layers"]
    status, output, _ = audited(
        write_config(tmp_path / "any.toml", settings),
        out,
        named,
        "audit.min_inversion_mse=1",
        flags=("--max-fidelity", "1"),
    )
    assert status == 3, "every setting gives its images away, though none is past the limit on fidelity"
    assert "The best setting, N=2 with Scramble, is unsafe: images are rebuilt" in output
    assert audited(file, out, named, "audit.min_inversion_mse=1", flags=())[0] == 0, "nothing asked for a check"

    results = splitaudit.audit(file, out, overrides=[*lenient, "assessment.cost=false", "audit.max_accuracy_lost=0.5"])
    assert results.deciding.reasons == ["the defences' cost in accuracy was not measured"]
    monkeypatch.setitem(controls.ATTACKS, "probe", 1.01)
    results = splitaudit.audit(file, out, overrides=lenient)
    assert (results.verdict, results.fidelity_check) == ("undecided", "undecided")
    assert results.deciding.reasons[0].startswith("probe failed its control")
    assert {"case": "control", "model.server_layers": 1} in [outcome.point for outcome in results.outcomes]


@pytest.fixture
def scrambled(frozen, tmp_path):
    """Audits one cut of a server whose answers are pure noise. Only theft has a limit."""

    def audit(audit=None, **tables):
        (tmp_path / "scramble.py").write_text(SCRAMBLE)
        limits = {"cuts": [3], "queries": 2000, "samples": 20, "attacker": "no-data", "max_accuracy_lost": 1}
        defence = [{"name": f"{tmp_path / 'scramble.py'}:Scramble"}]
        settings = frozen(audit=limits | (audit or {}), defence=defence, **tables)
        return splitaudit.audit(settings, tmp_path / "audit", quick=True, overrides=ANY_IMAGES, progress=False).deciding

    return audit


@pytest.mark.slow
def test_a_server_half_that_is_still_public_is_unsafe_whatever_the_server_answers(scrambled, trained_weights, tmp_path):
    public = load_file(trained_weights)
    first = next(name for name in models.small().state_dict())
    save_file(public | {first: public[first].flip(0)}, file := tmp_path / "public.safetensors")
    setting = scrambled(model={"public_weights": str(file)})
    (floor,) = (each for each in setting.attacks if each.name == "public")
    assert (setting.verdict, floor.role, floor.queries, setting.outsider < 0.6) == ("unsafe", "floor", 0, True)
    assert floor.fidelity > 0.99


@pytest.mark.slow
def test_a_server_that_gives_predictions_is_asked_for_them(scrambled):
    other = {"attacker": "other-images", "auxiliary": "digits"}
    setting = scrambled(other, model={"public_weights": "none"}, server={"predictions": True})
    best = max((each for each in setting.attacks if each.holding == "other-images"), key=lambda each: each.fidelity)
    assert (setting.verdict, best.name in ("knockoff", "distil")) == ("unsafe", True)


@pytest.mark.parametrize(
    ("audit", "message"),
    [
        ({"cuts": [9]}, "audit.cuts has 9: choose from 1, 2, 3, 4"),
        ({"attacker": "other-images"}, "audit.auxiliary"),
        ({"max_fidelity": 80}, "audit.max_fidelity"),
        ({"cut": [1]}, "is it cuts"),
    ],
)
def test_a_bad_audit_is_refused_before_anything_runs(config, tmp_path, audit, message):
    with pytest.raises(splitaudit.InputError, match=message):
        splitaudit.audit(config(audit=audit), tmp_path / "audit")
    assert not (tmp_path / "audit").exists()

import csv
import shutil

import pytest

import splitaudit
from splitaudit.audits.suite import Suite
from splitaudit.audits.verdict import judge
from splitaudit.config_file import ConfigTables
from splitaudit.inputs import Inputs
from splitaudit.reports.of_audit import audit_page
from splitaudit.sweeps.outcomes import Outcome
from splitaudit.sweeps.summary import summarise
from support import command, write_config

NOISE, L1 = {"name": "gradient-noise"}, {"name": "l1"}


def suite_for(settings, *, quick=False, own_cut=False):
    tables = ConfigTables.read(settings, ())
    if not own_cut:
        del tables.values["model"]["server_layers"]
    return Suite(tables, Inputs(), quick=quick), tables


def judged(settings, change=lambda point, attack: {}, **options):
    """An audit in which every attack does badly, but for `change`."""
    suite, tables = suite_for(settings, **options)
    harmless = {"status": "done", "fidelity": 0.3, "queries": 1, "inversion_mse": 0.05, "victim_accuracy": 0.9}
    outcomes = [
        Outcome(point=cell.point, seed=0, attack=attack.id, **harmless | change(cell.point, attack.id))
        for cell in suite.cells()
        for attack in cell.config.attack
    ]
    return judge(suite, suite.cells(), summarise(outcomes, tables))


@pytest.mark.long
def test_a_quick_audit_finds_an_unsafe_cut_and_reports_it(frozen, tmp_path):
    file, out = write_config(tmp_path / "audit.toml", frozen(audit={"cuts": [3]})), tmp_path / "audit"
    done = command("audit", file, "--out", out, "--quick", "--max-fidelity", "0.8")
    assert done.returncode == 3, done.stderr
    assert "takes about" in done.stderr.splitlines()[0]
    assert done.stdout.startswith("Your setting, N=3 with no defence, is unsafe")
    (row,) = csv.DictReader((out / "audit.csv").read_text(encoding="utf-8-sig").splitlines())
    assert float(row["training_images"]) >= float(row["no_data"]) > 0.8
    assert int(row["step_bytes"]) == 2 * 4 * 32 * 32 * 4 * 4
    report = (out / "report.html").read_text()
    assert report.count("data:image/png") >= 5

    lenient = command(
        "audit",
        file,
        "--out",
        out,
        "--quick",
        "--max-fidelity",
        "1",
        "--set",
        "audit.min_inversion_mse=0",
        "--set",
        "audit.max_inversion_ssim=1",
    )
    assert lenient.returncode == 4
    assert "No setting was shown to meet your limits" in lenient.stdout
    shutil.move(out, moved := tmp_path / "moved")
    (moved / "report.html").unlink()
    assert splitaudit.report(moved).read_text().count("data:image/png") == report.count("data:image/png")


def test_the_suite_covers_every_cut_each_defence_and_a_frozen_server(config):
    suite, _ = suite_for(config(defence=[NOISE, L1], training={"mode": "scratch"}, attack=[{"name": "gan"}]))
    cells = suite.cells()
    assert {cell.point["case"] for cell in cells} == {"none", "gradient-noise", "l1", "gradient-noise + l1"}
    assert {cell.config.model.server_layers for cell in cells} == {1, 2, 3, 4}
    assert {cell.config.training.mode for cell in cells} == {"frozen", "scratch"}
    for cell in cells:
        names = {attack.name for attack in cell.config.attack}
        assert {"probe", "train", "gan"} <= names
        assert ("adaptive" in names) == ("noise" in cell.point["case"])
    assert len(suite_for(config(), quick=True)[0].cuts) == 3


def test_only_a_setting_that_withstood_every_attack_is_recommended(config, tmp_path):
    def change(point, attack):
        return {
            (1, "audit-craft"): {"fidelity": 0.95},
            (2, "audit-gm"): {"status": "failed", "fidelity": None, "error": "it was killed"},
            (3, "audit-probe"): {"inversion_mse": 0.001},
        }.get((point["model.server_layers"], attack), {})

    results = judged(config(), change)
    assert [each.verdict for each in results.settings] == ["unsafe", "undecided", "unsafe", "meets the limits"]
    assert results.settings[0].fidelity["training-images"] == 0.95, "who holds more can do as much"
    assert audit_page(results, tmp_path).verdict[0].startswith("Use N=4 with no defence")
    assert results.fidelity_check == "met"
    assert judged(config(model={"server_layers": 1}), change, own_cut=True).fidelity_check == "exceeded"
    assert judged(config(model={"server_layers": 2}), change, own_cut=True).fidelity_check == "undecided"


@pytest.mark.parametrize(
    ("audit", "change", "quick", "verdict"),
    [
        ({}, {}, True, "undecided"),
        ({}, {"doubts": ["the victim has learned next to nothing"]}, False, "undecided"),
        ({}, {"inversion_ssim": 0.9}, False, "unsafe"),
        ({}, {"fidelity": 0.6, "test_images": 5}, False, "undecided"),
        ({}, {"accuracy_lost": 0.1}, False, "too costly"),
        ({"max_client_compute": 0.001}, {}, False, "too costly"),
        ({"max_step_mb": 0.001}, {}, False, "too costly"),
    ],
)
def test_low_fidelity_alone_recommends_nothing(config, audit, change, quick, verdict):
    results = judged(config(audit=audit), lambda point, attack: change, quick=quick)
    assert {each.verdict for each in results.settings} == {verdict}
    assert not results.recommended


def test_accuracy_that_further_training_destroys_counts_against_a_defence(config):
    def change(point, attack):
        return {"victim_accuracy": 0.7, "accuracy_lost": 0.0} if point["case"] == "l1" else {}

    verdicts = {each.defences: each.verdict for each in judged(config(defence=[L1]), change).settings}
    assert verdicts == {"none": "meets the limits", "l1": "too costly"}


def test_the_limit_applies_to_the_attacker_that_the_user_fears(config):
    def change(point, attack):
        return {"fidelity": 0.9} if attack == "audit-floor" else {}

    assert not judged(config(), change).recommended
    assert len(judged(config(audit={"attacker": "no-data"}), change).recommended) == 4


def test_cuts_lists_each_cuts_traffic_and_work(config, tmp_path):
    found = splitaudit.cuts(settings := config(model={"server_layers": 99}))
    assert [cut.activation for cut in found] == [(32,), (32,), (32, 4, 4), (16, 4, 4)]
    assert (found[0].server_parameters, found[0].server_macs) == (330, 320)
    assert found[-1].client_macs == 16 * 9 * 8 * 8
    assert (
        len({(cut.client_macs + cut.server_macs, cut.client_parameters + cut.server_parameters) for cut in found}) == 1
    )
    assert "16x4x4" in command("cuts", write_config(tmp_path / "config.toml", settings)).stdout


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

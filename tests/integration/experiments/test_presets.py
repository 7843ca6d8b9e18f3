import csv
import json

import pytest

import splitaudit
from splitaudit.presets.catalogue import Preset, preset_names
from support import command


@pytest.mark.slow
@pytest.mark.parametrize("name", preset_names())
def test_every_preset_runs_at_smoke_scale(name, tmp_path):
    results = splitaudit.reproduce(name, tmp_path, scale="smoke", progress=False)
    assert results.complete, [outcome.error for outcome in results.outcomes]
    assert all(set(results.show) & row.figures.keys() for row in results.rows)
    assert f"{name} at smoke scale" in (tmp_path / "report.html").read_text()


def test_the_command_prints_the_scale_and_the_published_figures(tmp_path):
    done = command("reproduce", "table5", "--scale", "smoke", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert "table5 at smoke scale" in done.stdout
    assert "82.7" in done.stdout
    (row,) = csv.DictReader((tmp_path / "comparison.csv").read_text(encoding="utf-8-sig").splitlines())
    assert (row["scale"], float(row["paper_fgsm"])) == ("smoke", pytest.approx(0.827))
    assert json.loads((tmp_path / "results.json").read_text())["scale"] == "smoke"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("table11", {}, "no preset"),
        ("table2", {"scale": "gpu"}, "no scale"),
        ("table2", {"data": {"cifar": "x.npz"}}, "--data cifar: choose"),
        ("figure6", {}, "--data imagenet=FOLDER"),
        ("table2", {"overrides": ['sweep.only=["thawed"]']}, 'no case "thawed"'),
        ("table2", {"overrides": ["model.server_layers=8"]}, "varies that"),
        ("table2", {"overrides": ["seed=1"]}, "sweep.seeds"),
        ("table2", {"scale": "smoke", "gpus": 0.5}, "needs --ray"),
    ],
)
def test_a_bad_request_is_refused_before_anything_runs(name, options, message, tmp_path):
    with pytest.raises(splitaudit.InputError, match=message):
        splitaudit.reproduce(name, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_attacks_that_replace_a_presets_own_keep_its_grid_and_scale():
    def attacks(name, scale, given):
        return [cell.config.attack[0] for cell in Preset(name, scale, [f"attack=[{given}]"]).cells()]

    assert [each.queries for each in attacks("figure4", "cpu", '{name="gm"}')] == [1_000, 10_000] * 3
    assert {each.recipe for each in attacks("table10", "paper", '{name="gm"}')} == {"paper"}
    assert attacks("table10", "cpu", '{name="gm"}')[0].queries == 20_000
    assert attacks("table10", "cpu", '{name="gm", queries=50_000}')[0].queries == 50_000
    with pytest.raises(splitaudit.InputError, match="give a list of tables"):
        attacks("table10", "cpu", '"gm"')

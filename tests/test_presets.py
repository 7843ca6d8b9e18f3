import csv
import json

import pytest

import splitaudit
from splitaudit.presets.catalogue import SCALES, Preset, preset_names
from support import command


@pytest.mark.parametrize("name", preset_names())
def test_every_preset_runs_at_smoke_scale(name, tmp_path):
    results = splitaudit.reproduce(name, tmp_path, scale="smoke", progress=False)
    assert results.complete, [outcome.error for outcome in results.outcomes]
    assert all(set(results.show) & row.figures.keys() for row in results.rows)
    assert f"{name} at smoke scale" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("name", preset_names())
def test_every_published_figure_belongs_to_a_row_of_the_paper_scale(name):
    preset = Preset(name, "paper")
    rows = [(cell.point, each.id) for cell in preset.cells() for each in cell.config.attack or cell.config.inversion]
    for point, attack, figure, _ in preset.published():
        assert (point, attack) in rows
        assert figure in preset.description.show


def test_scales_set_the_width_schedule_and_budgets():
    def scratch(scale, *overrides):
        cell = next(each for each in Preset("Table 2", scale, overrides).cells() if each.point["case"] == "scratch")
        config, craft = cell.config, cell.config.attack[0]
        return config.model.width, config.training.epochs, craft.queries, craft.start_epoch, craft.fit.epochs

    assert scratch("paper") == (1, 200, 200_000, 160, 200)
    assert scratch("cpu") == (0.25, 8, 20_000, 6, None)
    assert scratch("cpu", "attack.*.queries=50_000", "training.epochs=20") == (0.25, 20, 50_000, 16, None)


def test_the_command_prints_the_scale_and_the_published_figures(tmp_path):
    done = command("reproduce", "table5", "--scale", "smoke", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert "table5 at smoke scale" in done.stdout
    assert "82.7" in done.stdout
    (row,) = csv.DictReader((tmp_path / "comparison.csv").read_text(encoding="utf-8-sig").splitlines())
    assert (row["scale"], float(row["paper_fgsm"])) == ("smoke", pytest.approx(0.827))
    assert json.loads((tmp_path / "results.json").read_text())["scale"] == "smoke"


@pytest.mark.parametrize("scale", SCALES)
def test_the_list_gives_each_presets_data_and_cost(scale):
    listed = {each.name: each for each in splitaudit.list_presets(scale)}
    assert {f"table{n}" for n in range(2, 11)} | {f"figure{n}" for n in (2, 4, 5, 6, 7, 8, 9)} < listed.keys()
    assert listed["table2"].data == (["digits"] if scale == "smoke" else ["cifar10", "cifar100"])
    assert listed["table5"].trainings == 1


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

import pytest

import splitaudit
from splitaudit.presets.catalogue import SCALES, Preset, preset_names
from splitaudit.sweeps.outcomes import Outcome


@pytest.mark.parametrize("name", preset_names())
def test_every_published_figure_belongs_to_a_row_of_the_paper_scale(name):
    preset = Preset(name, "paper")
    rows = [(cell.point, each.id) for cell in preset.cells() for each in cell.config.attack or cell.config.inversion]
    assert rows
    cases = preset.tables.values["sweep"]["cases"]
    starts = {case.get("after") for case in cases.values()}  # These may only train a victim for other cases.
    assert {point["case"] for point, _ in rows} >= cases.keys() - starts
    assert set(preset.description.show) <= Outcome.model_fields.keys()
    published = list(preset.published())
    assert bool(published) != name.startswith("figure"), "the paper's plots alone come without numbers"
    for point, attack, figure, _ in published:
        assert (point, attack) in rows
        assert figure in preset.description.show


def test_scales_set_the_width_schedule_and_budgets():
    def scratch(scale, *overrides):
        cell = next(each for each in Preset("Table 2", scale, overrides).cells() if each.point["case"] == "scratch")
        config, craft = cell.config, cell.config.attack[0]
        return config.model.width, config.training.epochs, craft.queries, craft.start_epoch, craft.fit.epochs

    assert scratch("paper") == (1, 200, 200_000, 160, 200)
    assert scratch("cpu") == (0.25, 200, 20_000, 160, None)
    assert scratch("cpu", "attack.*.queries=50_000", "training.epochs=20") == (0.25, 20, 50_000, 16, None)


@pytest.mark.parametrize("scale", SCALES)
def test_the_list_gives_each_presets_data_and_cost(scale):
    listed = {each.name: each for each in splitaudit.list_presets(scale)}
    assert {f"table{n}" for n in range(2, 11)} | {f"figure{n}" for n in (2, 4, 5, 6, 7, 8, 9)} < listed.keys()
    assert listed["table2"].data == (["digits"] if scale == "smoke" else ["cifar10", "cifar100"])
    assert listed["table5"].trainings == 1


def test_an_early_start_in_figure_9_has_the_queries_to_go_on_to_the_end():
    for config in (cell.config for cell in Preset("figure9", "cpu").cells()):
        training = config.training
        for attack in (each for each in config.attack if each.sends_queries):
            turns = (training.epochs - attack.start_epoch) * training.steps_per_epoch * training.batch_size
            assert turns <= attack.queries <= 40_000

"""The suite of attacks and settings that an audit runs."""

from types import SimpleNamespace

import pytest

import models
from splitaudit.audits.measures import Measurer
from splitaudit.audits.suite import Suite
from splitaudit.config.inputs import Inputs
from splitaudit.config.loading import ConfigTables
from splitaudit.runs.folder import RunFolder, RunPlan
from splitaudit.runs.prepare import Preparation

NOISE, L1 = {"name": "gradient-noise"}, {"name": "l1"}


def suite_for(settings, *, quick=False):
    tables = ConfigTables.read(settings, ())
    del tables.values["model"]["server_layers"]
    return Suite(tables, Inputs(), quick=quick)


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"assessment": {"cost": False}}, "assessment.cost"),
        ({"assessment": {"invert_training": False}, "training": {"mode": "scratch"}}, "assessment.invert_training"),
        ({"inversion": [{"name": "decoder", "epoch": 0}]}, "has an epoch"),
        ({"model": {"module": models.small(), "server_layers": 2}, "training": {"mode": "scratch"}}, "public_weights"),
    ],
)
def test_a_doubt_that_no_defence_could_settle_is_known_before_any_is_trained(config, tables, cause):
    assert suite_for(config()).obstacle() is None
    assert cause in suite_for(config() | tables).obstacle()


def test_a_module_that_learns_from_scratch_is_trained_before_it_is_frozen(config):
    model = {"module": models.small(), "server_layers": 2}
    suite = suite_for(config(training={"mode": "scratch"}) | {"model": model})
    cells = [*suite.cells(), *suite.outsider_cells(), suite.control_cell(1, ["train"], exact=True)]
    assert not any(each.config.plan.pretrained for each in cells)


def test_a_candidates_outsider_does_not_bear_its_defences(config):
    settings = config(training={"mode": "scratch"}, defence=[{"name": "bottleneck", "channels": 2}])
    (cell,) = Suite(ConfigTables.read(settings, ()), Inputs(), quick=False, only_own=True).outsider_cells()
    assert cell.config.defence == ()


def test_a_full_audit_also_tries_attackers_who_ignore_the_public_weights(frozen, trained_weights):
    suite = suite_for(frozen(model={"public_weights": str(trained_weights)}, defence=[NOISE]))
    attacks = [*suite.cells()[-1].config.attack, *suite.outsider_cells()[0].config.attack]
    for from_public in (True, False):
        names = {each.name for each in attacks if each.samples and each.from_public == from_public}
        assert names == {"probe", "adaptive", "train", "naive"}


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"defence": [{"name": "ressfl"}], "assessment": {"invert_training": False}}, "invert_training is false"),
        ({"model": {"module": models.small(), "trained": False, "server_layers": 2}}, "model.public_weights"),
    ],
)
def test_what_an_audit_could_not_see_blocks_a_pass(config, tmp_path, tables, cause):
    suite = suite_for(config() | tables)
    last = suite.cells()[-1]
    cell = SimpleNamespace(cell=last, config=last.config, caveats=[], attacks=[], inversions=[])
    assert any(cause in each.text and each.blocks for each in Measurer(suite, [], tmp_path)._caveats([cell]))


def test_the_suite_covers_every_cut_each_defence_and_a_frozen_server(config):
    suite = suite_for(config(defence=[NOISE, L1], training={"mode": "scratch"}, attack=[{"name": "gan"}]))
    cells = suite.cells()
    assert {cell.point["case"] for cell in cells} == {"none", "gradient-noise", "l1", "gradient-noise + l1"}
    assert {cell.config.model.server_layers for cell in cells} == {1, 2, 3, 4}
    assert {cell.config.training.mode for cell in cells} == {"frozen", "scratch"}
    for cell in cells:
        names = {attack.name for attack in cell.config.attack}
        assert {"probe", "train", "gan"} <= names
        assert ("adaptive" in names) == ("noise" in cell.point["case"])
        assert cell.config.plan.inverts_training == (
            cell.config.training.mode == "scratch" or "l1" in cell.point["case"]
        )
    assert len(suite_for(config(), quick=True).cuts) == 3


def test_the_suite_has_an_attacker_with_other_images_and_training_images(config, inputs):
    suite = suite_for(config(audit={"auxiliary": str(inputs / "digits.npz")}, defence=[NOISE]))
    both = {attack.name for attack in suite.cells()[-1].config.attack if attack.data and attack.samples}
    assert both == {"probe", "adaptive"}


def test_roles_owe_nothing_to_ids(config):
    suite = suite_for(config(attack=[{"name": "gan", "id": "audit-probe-7"}], defence=[NOISE]))
    roles = {attack.id: suite.role(attack.id) for attack in suite.cells()[-1].config.attack}
    assert [roles[name] for name in ("audit-probe-7", "audit-probe-1000", "adaptive")] == ["own", "curve", "attack"]


def test_on_a_learning_server_only_the_users_own_attack_can_run_out_of_turns(config, tmp_path):
    suite = suite_for(config(training={"mode": "scratch", "epochs": 10}, attack=[{"name": "gan"}]))
    learning = next(cell.config for cell in suite.cells() if cell.config.training.mode == "scratch")
    Preparation(learning).write(RunFolder(tmp_path))
    blocked = {each.id: each.caveats[0] for each in RunPlan.read(tmp_path).attacks if each.caveats}
    assert list(blocked) == ["gan"]
    assert blocked["gan"].blocks and "has turns for only" in blocked["gan"].text


def test_weights_with_a_built_in_defence_get_a_control_that_is_trained_without_it(frozen):
    suite = Suite(ConfigTables.read(frozen(defence=[L1], model={"already_defended": True}), ()), Inputs(), quick=False)
    control = suite.control_cell(2, {"train"}, exact=True).config
    assert (control.defence, control.plan.pretrained, control.model.server_layers) == ((), False, 2)
    assert [attack.name for attack in control.attack] == ["train"]


def test_a_deep_model_has_figures_for_attacks_at_six_cuts_with_its_own_among_them(config):
    tables = ConfigTables.read(
        config(data={"size": 32}, model={"name": "vgg11", "width": 0.125, "server_layers": 4}), ()
    )
    suite = Suite(tables, Inputs(), quick=False)
    assert suite.cuts == list(range(1, 11))
    assert suite.attacked_cuts == [1, 4, 5, 6, 8, 10]

"""Each defence acts in a run, is charged for what it costs, and meets an attack that knows it."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import splitaudit
from support import (
    ACTIVATIONS,
    LABELS,
    NO_TRIALS,
    PATIENCE,
    attack_in_threads,
    connect,
    identical,
    refusal,
    serve_in_thread,
    train_in_threads,
)

CLIENT_SIDE = ["l1", "bottleneck", "laplace-noise", "dropout", "top-k", "distance-correlation"]
RIVALS = [{"name": name, "warm_up_steps": 2} for name in ("ressfl", "adversarial-noise")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_l1_shrinks_the_client_half_alone(config, tmp_path):
    plain = train_in_threads(config(), tmp_path / "plain")
    defended = train_in_threads(config(defence=[{"name": "l1", "strength": 0.02}]), tmp_path / "l1")
    ratios = [defended[name].abs().sum() / plain[name].abs().sum() for name in ("1.0.weight", "2.0.weight")]
    assert ratios[0] < 0.5 < 0.9 < ratios[1]


def test_every_defence_composes_and_a_resumed_run_ends_the_same(config, tmp_path):
    at_server = [{"name": "gradient-noise", "scale": 0.1}, {"name": "gradient-clipping"}, {"name": "guard"}]
    at_server += [{"name": "gradient-quantisation", "bits": 8}, {"name": "query-budget"}]
    attack = {"name": "gan", "start_epoch": 1, "queries": 64, "fit": {"steps": 1, "cache": 4}}
    settings = config(
        defence=[*({"name": name} for name in CLIENT_SIDE), *RIVALS, *at_server],
        training={"mode": "scratch", "clients": 2, "batch_size": 64},
        compute={"clients_per_process": 2},
        assessment=NO_TRIALS,
        attack=[attack],
    )
    results = splitaudit.run(settings, run := tmp_path / "run", progress=False)
    assert (results.complete, results.cost, len(results.defences)) == (True, None, 13)
    first, guard = load_file(run / "victim.safetensors"), (run / "server" / "guard.json").read_text()
    assert first["before_cut.ressfl.weight"].shape == (8, 8, 3, 3)

    for path in (*run.glob("*/checkpoints/training/epoch-0002.safetensors"), run / "server" / "victim.safetensors"):
        path.unlink()
    splitaudit.run(settings, run, resume=True, progress=False)
    assert identical(first, run / "victim.safetensors")
    assert guard == (run / "server" / "guard.json").read_text()


def test_useless_answers_are_not_free_on_a_frozen_server(frozen, tmp_path, capfd):
    settings = frozen(
        {"name": "probe", "queries": 100, "fit": {"steps": 5}},
        model={"server_layers": 1},
        defence=[{"name": "gradient-clipping", "norm": 1e-9}],
        training={"clients": 1},
        assessment={"adapt": False},
    )
    results = splitaudit.run(settings, tmp_path / "run")
    shown = capfd.readouterr().err
    assert shown.index("The strongest attack is probe") < shown.index("now trains 2 more victims, in about")
    assert not any("not been measured" in warning for warning in results.warnings)
    assert results.victim.accuracy > 0.9
    assert results.cost.afresh
    assert results.cost.accuracy_lost == results.cost.undefended_accuracy - results.cost.accuracy > 0.3


def test_training_that_a_defence_breaks_is_an_error_and_no_low_cost(frozen, tmp_path):
    settings = frozen(defence=[{"name": "gradient-noise", "scale": 1e6}], training={"clients": 1, "epochs": 1})
    results = splitaudit.run(settings, tmp_path / "run", progress=False)
    assert (results.complete, results.cost.accuracy_lost) == (False, None)
    assert "diverged" in results.cost.error


def test_a_repeated_step_cannot_average_the_noise_away(frozen, tmp_path):
    settings = frozen({"name": "gan"}, defence=[{"name": "gradient-noise"}], assessment=NO_TRIALS)
    server, address = serve_in_thread(run := splitaudit.prepare(settings, tmp_path / "run"))
    with connect(run / "attacker-gan", address) as attacker:
        attacker.join()()
        first, again, second = (attacker.step(0, step, ACTIVATIONS, LABELS)() for step in (0, 0, 1))
        attacker.complete()
    server.result(PATIENCE)
    assert (first.equal(again), first.equal(second)) == (True, False)


def test_a_budget_is_an_honest_schedule_for_each_seat(frozen, tmp_path):
    budget, schedule = [{"name": "query-budget"}], 2 * 15 * 32
    attacks = [{"name": "gan", "id": f"gan-{n}", "attackers": n, "fit": {"steps": 1, "cache": 4}} for n in (1, 2)]
    results = attack_in_threads(frozen(*attacks, defence=budget, assessment=NO_TRIALS), tmp_path / "run")
    assert [attack.queries for attack in results.values()] == [schedule, 2 * schedule]

    settings = frozen({"name": "gan"}, defence=budget, training={"epochs": 1, "batch_size": 2}, assessment=NO_TRIALS)
    server, address = serve_in_thread(run := splitaudit.prepare(settings, tmp_path / "greedy"))
    with connect(run / "attacker-gan", address) as attacker:
        attacker.join()()
        assert "480 left" in refusal(attacker.step(0, 0, ACTIVATIONS.repeat(121, 1, 1, 1), LABELS.repeat(121)))[1]
        attacker.complete()
    server.result(PATIENCE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "defence", [{"name": "gradient-clipping", "norm": 1e-3}, {"name": "gradient-noise", "scale": 2}], ids=str
)
def test_the_adapted_attack_sees_through_spoiled_answers(frozen, tmp_path, defence):
    attack = {"name": "adaptive", "queries": 3000, "fit": {"steps": 300}}
    settings = frozen(attack, model={"server_layers": 2}, defence=[defence], assessment=NO_TRIALS)
    assert attack_in_threads(settings, tmp_path / "run")["adaptive"].fidelity > 0.85


def test_trained_weights_are_trained_further_under_a_client_side_defence(frozen, trained_weights, tmp_path):
    settings = frozen(defence=[{"name": "bottleneck"}], training={"epochs": 1})
    victim = train_in_threads(settings, run := tmp_path / "run")
    assert not victim["0.0.weight"].equal(load_file(trained_weights)["0.0.weight"])
    assert identical(run / "cost" / "undefended" / "server" / "initial.safetensors", trained_weights)

    shutil.copy(run / "server" / "victim.safetensors", defended := tmp_path / "defended.safetensors")
    settings["model"] |= {"weights": str(defended), "already_defended": True}
    assert identical(train_in_threads(settings, tmp_path / "again"), victim)


def test_a_resistant_client_half_moves_to_other_classes_unchanged(config, tmp_path):
    model = {"name": "vgg11", "width": 0.1, "server_layers": 9}
    settings = config(model=model, defence=[RIVALS[0]], training={"epochs": 1, "client_learning_rate": 0})
    expert = load_file(splitaudit.prepare(settings, tmp_path / "expert") / "server" / "initial.safetensors")
    expert |= {"fc3.weight": torch.ones(100, 51), "fc3.bias": torch.ones(100)}
    save_file({name: value + 0.01 if "conv" in name else value for name, value in expert.items()}, tmp_path / "e.st")
    settings["model"]["start_from"] = str(tmp_path / "e.st")
    victim = train_in_threads(settings, tmp_path / "run")
    torch.testing.assert_close(victim["conv2.weight"], expert["conv2.weight"] + 0.01)
    torch.testing.assert_close(victim["before_cut.ressfl.weight"], expert["before_cut.ressfl.weight"])
    assert victim["fc3.weight"].shape == (10, 51)

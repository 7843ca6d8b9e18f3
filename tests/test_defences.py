"""Each defence does what it says, is charged for what it costs, and meets an attack that knows it."""

import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import splitaudit
from splitaudit.config.loading import load_config
from splitaudit_core.defences.answers import GradientClipping, GradientNoise, GradientQuantisation
from splitaudit_core.defences.penalties import DistanceCorrelation
from splitaudit_core.defences.perturbations import Dropout, LaplaceNoise, TopK
from splitaudit_core.defences.ressfl import Bottleneck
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

GRADIENT = torch.randn(64, 8, 6, 6, generator=torch.Generator().manual_seed(7)) * torch.linspace(0.1, 1, 64).view(
    -1, 1, 1, 1
)
CLIENT_SIDE = ["l1", "bottleneck", "laplace-noise", "dropout", "top-k", "distance-correlation"]
RIVALS = [{"name": name, "warm_up_steps": 2} for name in ("ressfl", "adversarial-noise")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def spoil(defence, activations):
    return defence.layers(activations.shape[1:])[0].eval()(activations)


def test_noise_is_in_proportion_to_the_gradient():
    assert (GradientNoise(scale=3).answer(GRADIENT) - GRADIENT).std() == pytest.approx(
        3 * float(GRADIENT.std()), rel=0.03
    )


def test_clipping_shortens_only_long_rows():
    before, after = GRADIENT.flatten(1), GradientClipping(norm=5).answer(GRADIENT).flatten(1)
    torch.testing.assert_close(after.norm(dim=1), before.norm(dim=1).clamp(max=5))
    torch.testing.assert_close(torch.cosine_similarity(before, after), torch.ones(64))


@given(st.integers(1, 6))
def test_quantisation_has_its_levels_and_no_bias(bits):
    answer = GradientQuantisation(bits=bits).answer(GRADIENT)
    assert len(answer.unique()) <= 2**bits
    assert (answer * GRADIENT).sum() / GRADIENT.square().sum() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("defence", [GradientNoise(), GradientClipping(), GradientQuantisation()])
def test_a_zero_gradient_stays_zero(defence):
    assert defence.answer(torch.zeros(2, 3)).abs().max() < 1e-20


def test_perturbations_act_in_eval_mode_at_their_stated_strength():
    assert (spoil(LaplaceNoise(scale=0.1), GRADIENT) - GRADIENT).abs().mean() == pytest.approx(0.1, rel=0.03)
    dropped, pruned = spoil(Dropout(share=0.25), GRADIENT), spoil(TopK(share=0.6), GRADIENT)
    assert [float((each == 0).float().mean()) for each in (dropped, pruned)] == pytest.approx([0.25, 0.6], abs=0.01)
    assert torch.equal(dropped[dropped != 0], GRADIENT[dropped != 0])
    assert GRADIENT[pruned == 0].abs().max() <= pruned[pruned != 0].abs().min()


def test_distance_correlation_is_one_for_a_scaled_copy_and_lower_for_unrelated_rows():
    pixels, penalty = torch.rand(200, 1, 1, 2), DistanceCorrelation(strength=1).penalty
    assert penalty(None, pixels, 7 * pixels) == pytest.approx(1, abs=1e-3)
    assert penalty(None, pixels, torch.rand(200, 2)) < 0.25


@pytest.mark.parametrize(("shape", "stride"), [((6, 8, 8), 1), ((6, 7, 8), 2), ((20,), 1), ((5, 20), 1)])
def test_a_bottleneck_gives_the_server_its_shape_back(shape, stride):
    narrow, widen = Bottleneck(channels=2, stride=stride).layers(shape)
    assert (sent := narrow(torch.rand(3, *shape))).numel() < torch.rand(3, *shape).numel() / 2
    assert widen(sent).shape[1:] == shape


def test_l1_shrinks_the_client_half_alone(config, tmp_path):
    plain = train_in_threads(config(), tmp_path / "plain")
    defended = train_in_threads(config(defence=[{"name": "l1", "strength": 0.02}]), tmp_path / "l1")
    ratios = [defended[name].abs().sum() / plain[name].abs().sum() for name in ("1.0.weight", "2.0.weight")]
    assert ratios[0] < 0.5 < 0.9 < ratios[1]


@pytest.mark.long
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


@pytest.mark.long
def test_useless_answers_are_not_free_on_a_frozen_server(frozen, tmp_path):
    settings = frozen(
        {"name": "probe", "queries": 100, "fit": {"steps": 5}},
        model={"server_layers": 1},
        defence=[{"name": "gradient-clipping", "norm": 1e-9}],
        training={"clients": 1},
        assessment={"adapt": False},
    )
    results = splitaudit.run(settings, tmp_path / "run", progress=False)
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


@pytest.mark.parametrize(
    "defence", [{"name": "gradient-clipping", "norm": 1e-3}, {"name": "gradient-noise", "scale": 2}], ids=str
)
def test_the_adapted_attack_sees_through_spoiled_answers(frozen, tmp_path, defence):
    attack = {"name": "adaptive", "queries": 3000, "fit": {"steps": 300}}
    settings = frozen(attack, model={"server_layers": 2}, defence=[defence], assessment=NO_TRIALS)
    assert attack_in_threads(settings, tmp_path / "run")["adaptive"].fidelity > 0.85


def test_server_side_defences_bring_an_adapted_attack_for_each_attacker_and_the_floor():
    attacks = [{"name": "craft", "queries": 50}, {"name": "gan", "queries": 70}, {"name": "softtrain", "queries": 90}]
    added = load_config({"attack": attacks, "defence": [{"name": "guard"}]}).attack[3:]
    assert [(each.id, each.samples, each.queries, each.attackers) for each in added[:4]] == [
        ("adaptive", None, 70, 30),
        ("probe", None, 70, 30),
        ("adaptive-2", "usual", 90, 30),
        ("probe-2", "usual", 90, 30),
    ]
    assert [(each.id, each.name) for each in added[4:]] == [("floor", "train")]
    weak = load_config({"attack": [*attacks, {"name": "adaptive", "queries": 9}], "defence": [{"name": "guard"}]})
    assert ("adaptive", 70, 30) in [(each.name, each.queries, each.attackers) for each in weak.attack]
    assert len(load_config({"attack": attacks, "defence": [{"name": "l1"}]}).attack) == 3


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


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"defence": [{"name": "l2"}]}, r"defence\.0\.name: no defence is called 'l2'"),
        ({"defence": [{"name": "l1", "strenght": 1}]}, r"unknown key defence\.0\.strenght \(is it strength\?\)"),
        ({"defence": [{"name": "l1"}, {"name": "l1"}]}, "listed twice"),
        ({"defence": {"name": "l1"}}, r"write \[\[defence\]\]"),
        ({"defence": [{"name": "l1"}], "training": {"epochs": 0}}, "takes effect through training"),
        ({"defence": [{"name": "query-budget", "queries": 959}]}, "an honest client's schedule takes 960"),
        ({"defence": [{"name": "bottleneck", "stride": 2}], "model": {"server_layers": 1}}, "needs feature maps"),
    ],
)
def test_a_defence_that_cannot_work_is_refused(config, tmp_path, tables, message):
    with pytest.raises(splitaudit.InputError, match=message):
        splitaudit.prepare(config(**tables), tmp_path / "run")

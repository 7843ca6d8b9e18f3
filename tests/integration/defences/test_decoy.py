"""A decoy's answers say nothing of the server's real layers, and the adapted attack takes all that they do say."""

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
    run_in_threads,
    serve_in_thread,
    tiny_config,
)

DECOY = {"name": "decoy", "grid": 1}
NOT_REAL = ("0.", "decoy_head.")  # The client half, and the decoy.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def decoyed(inputs, tmp_path_factory):
    """A config for a frozen victim that was trained under a decoy."""
    tables = {"model": {"server_layers": 4}, "training": {"clients": 1, "epochs": 4}, "assessment": NO_TRIALS}
    settings = tiny_config(inputs, defence=[DECOY], **tables)
    results = splitaudit.run(settings, run := tmp_path_factory.mktemp("decoy") / "run", progress=False)
    assert results.victim.accuracy > 0.9
    settings["model"] |= {"weights": str(run / "victim.safetensors"), "already_defended": True}
    return settings


def with_other_real_weights(run, scale=-1.0):
    weights = load_file(path := run / "server" / "initial.safetensors")
    real = [name for name in weights if name.endswith("weight") and not name.startswith(NOT_REAL)]
    assert real
    save_file(weights | {name: scale * weights[name] for name in real}, path)
    return run


def answers_of(run):
    server, address = serve_in_thread(run)
    with connect(run / "attacker-gan", address) as attacker:
        attacker.join()()
        found = [attacker.step(0, step, size * ACTIVATIONS[:, :16], LABELS)() for step, size in enumerate((1, 1, 1e6))]
        attacker.complete()
    server.result(PATIENCE)
    return torch.stack(found)


@pytest.mark.parametrize("scale", [-1.0, 1e20], ids=["others", "overflowing"])
def test_frozen_servers_whose_real_weights_differ_give_the_same_bits(decoyed, tmp_path, scale):
    settings = decoyed | {"attack": [{"name": "gan"}]}
    first, second = (splitaudit.prepare(settings, tmp_path / name) for name in "ab")
    answers = answers_of(first)
    assert answers[0].any()
    assert answers.equal(answers_of(with_other_real_weights(second, scale)))


@pytest.mark.parametrize("mode", ["scratch", "finetune"])
def test_learning_servers_whose_real_weights_differ_give_every_client_the_same_bits(config, decoyed, tmp_path, mode):
    """What honest clients learn and what the attacker fits both follow from the answers, and so do the guard's."""
    attack = {"name": "probe", "start_epoch": 1, "queries": 128, "fit": {"steps": 2}}
    settings = (decoyed if mode == "finetune" else config(model={"server_layers": 4}, assessment=NO_TRIALS)) | {
        "attack": [attack],
        "defence": [DECOY, {"name": "guard", "action": "report"}, {"name": "gradient-noise", "scale": 0.1}],
        "training": {"mode": mode, "clients": 2, "epochs": 2, "batch_size": 64},
    }
    runs = [splitaudit.prepare(settings, tmp_path / name) for name in "ab"]
    with_other_real_weights(runs[1])
    for run in runs:
        splitaudit.run(settings, run, resume=True, progress=False)
    first, second = (load_file(run / "victim-probe.safetensors") for run in runs)
    same = {name for name in first if first[name].equal(second[name])}
    assert {name for name in first if name.startswith(NOT_REAL)} <= same
    assert not any(name.endswith("weight") for name in same if not name.startswith(NOT_REAL))
    assert not first["0.0.weight"].equal(load_file(runs[0] / "server" / "initial.safetensors")["0.0.weight"])
    assert identical(*(run / "attacker-probe" / "surrogate.safetensors" for run in runs))
    assert len({(run / "server" / "guard.json").read_text() for run in runs}) == 1


def test_the_adapted_attack_copies_the_decoy_exactly_and_samples_improve_on_it(decoyed, tmp_path):
    attacks = [{"name": "adaptive"}, {"name": "adaptive", "id": "labelled", "samples": 200, "fit": {"steps": 100}}]
    results = attack_in_threads(decoyed | {"attack": attacks}, run := tmp_path / "run")
    bare, labelled = results["adaptive"], results["labelled"]
    assert (bare.details["estimator"], bare.details["decoy_share"], bare.queries < 2000) == ("linear", 1, True)
    assert 0 < labelled.details["decoy_share"] < 1
    assert labelled.accuracy > bare.accuracy > 0.5

    stolen = splitaudit.load_surrogate(run, "adaptive")
    inputs = torch.randn(16, 1, 8, 8)
    copied = stolen(inputs).log_softmax(1)
    stolen.load_state_dict(load_file(run / "victim.safetensors") | {"decoy_head.share": torch.ones(())})
    torch.testing.assert_close(copied, stolen(inputs).log_softmax(1), atol=0.02, rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"defence": [DECOY, {"name": "gradient-noise"}]},
        {"training": {"mode": "finetune", "clients": 1, "epochs": 2, "batch_size": 32}},
    ],
    ids=["noise", "learning"],
)
def test_the_decoy_is_copied_through_noise_and_while_it_learns(decoyed, tmp_path, change):
    attack = {"attack": [{"name": "adaptive", "queries": 3000}]}
    (exact,) = attack_in_threads(decoyed | attack, tmp_path / "exact").values()
    (result,) = run_in_threads(decoyed | attack | change, tmp_path / "run").attacks
    assert result.fidelity > exact.fidelity - 0.1


def test_after_its_epochs_the_client_half_is_fixed_and_an_attacker_comes_before_then(config, tmp_path):
    def trained(epochs, **tables):
        training = {"mode": "scratch", "clients": 2, "epochs": epochs, "schedule": "constant"}
        model = {"name": "small_without_dropout", "server_layers": 4}
        settings = config(
            model=model, training=training, defence=[DECOY | {"epochs": 1}], assessment=NO_TRIALS, **tables
        )
        return run_in_threads(settings, run := tmp_path / str(epochs)), load_file(run / "victim.safetensors")

    attacks = [{"name": "adaptive", "fit": {"steps": 5}}]
    (first, short), (results, long) = trained(1), trained(4, attack=attacks)
    same = {name for name in short if short[name].equal(long[name])}
    assert {"0.0.weight", "0.1.bias", "decoy_head.layers.2.weight", "decoy_head.layers.1.running_mean"} <= same
    assert same.isdisjoint({"0.1.running_mean", "1.0.weight", "4.weight"})
    assert results.victim.accuracy > first.victim.accuracy + 0.1, "the real layers go on learning"
    assert (results.attacks[0].start_epoch, results.attacks[0].details["images"]) == (0, 1440 // 2 // 32 * 32)


def test_against_a_decoy_that_never_learned_the_attacker_fits_a_head_of_its_own(frozen, tmp_path):
    attack = {"name": "adaptive", "samples": 300, "fit": {"steps": 4}}
    settings = frozen(attack, defence=[{"name": "decoy", "epochs": 0}], training={"epochs": 1}, assessment=NO_TRIALS)
    (result,) = run_in_threads(settings, tmp_path / "run").attacks
    assert (result.details["decoy_refitted"], result.details["decoy_share"] > 0.5) == ("yes", True)
    assert result.fidelity > 0.85


def test_a_copy_that_falls_short_of_the_decoy_blocks_a_pass(decoyed, tmp_path):
    (result,) = attack_in_threads(decoyed | {"attack": [{"name": "adaptive"}]}, run := tmp_path / "run").values()
    assert result.caveats == []
    weights, head = load_file(path := run / result.surrogate), "decoy_head.layers.2.weight"
    save_file(weights | {head: weights[head].flip(0)}, path)
    (caveat,) = splitaudit.score(run, progress=False).attacks[0].caveats
    assert ("failed to copy the decoy" in caveat.text, caveat.blocks) == (True, True)


@pytest.mark.slow
def test_predictions_give_the_real_layers_away_even_to_an_attacker_with_few_inputs(decoyed, tmp_path):
    attacks = [{"name": name, "samples": 20, "queries": 3000} for name in ("knockoff", "distil")]
    results = attack_in_threads(decoyed | {"attack": attacks, "server": {"predictions": True}}, tmp_path / "run")
    assert (results["knockoff"].queries, results["distil"].queries) == (20, 3000)
    assert results["distil"].fidelity > max(0.9, results["knockoff"].fidelity)

"""Whole runs on a real GPU, long enough for the attacks to succeed. They are skipped without one."""

import numpy as np
import pytest
import torch

import splitaudit
from samples import customers, tones
from support import MODELS, NO_TRIALS, identical

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

CUDA = {"device": "cuda", "precision": "auto"}
SHORT = {"fit": {"steps": 100, "cache": 1000}}
INVERSIONS = [{"name": "decoder", "steps": 150}, {"name": "optimisation"}]


def fidelities(results):
    assert results.complete, results.warnings
    return {attack.id: attack.balanced_fidelity or attack.fidelity for attack in results.attacks}


@pytest.mark.parametrize("mode", ["frozen", "scratch"])
@pytest.mark.parametrize("names", [("probe", "craft", "gan", "gm"), ("train", "softtrain", "naive", "emgan")], ids=min)
def test_every_attack_copies_the_victim(config, tmp_path, mode, names):
    attacks = [{"name": name, "queries": 3200} for name in names]
    settings = config(compute=CUDA, training={"mode": mode, "epochs": 20}, attack=attacks)
    results = splitaudit.run(settings, tmp_path, progress=False)
    assert results.victim.accuracy > 0.9
    assert min((found := fidelities(results)).values()) > 0.2, found
    assert max(found.values()) > 0.85, found


def test_attacks_on_predictions_inversions_and_adversarial_examples(frozen, tmp_path):
    settings = frozen(
        *({"name": name, "samples": 300, **SHORT} for name in ("knockoff", "copycat")),
        {"name": "dfme", "queries": 4000, **SHORT},
        compute=CUDA,
        server={"predictions": True},
        inversion=INVERSIONS,
        transfer={"images": 100, "fgsm_step": 1.0, "pgd_steps": 2},
    )
    results = splitaudit.run(settings, tmp_path, progress=False)
    assert fidelities(results)["knockoff"] > 0.5
    assert results.attacks[0].transfer.fgsm > 0.1
    assert all(each.mse < each.mean_image.mse for each in results.inversions)


def test_the_adaptive_attack_gets_past_the_guard(frozen, tmp_path):
    attack = {"name": "adaptive", "queries": 10_000, "samples": 100}
    settings = frozen(attack, compute=CUDA, defence=[{"name": "guard"}], assessment=NO_TRIALS)
    assert fidelities(splitaudit.run(settings, tmp_path, progress=False))["adaptive"] > 0.8


def test_the_same_seed_gives_the_same_victim_and_copy(config, tmp_path):
    settings = config(
        compute=CUDA,
        data={"size": 32},
        model={"name": "vgg11", "width": 0.5, "server_layers": 8},
        training={"clients": 1, "batch_size": 128},
        attack=[{"name": "probe", "queries": 1000, "fit": {"steps": 20}}],
    )
    for name in "ab":
        splitaudit.run(settings, tmp_path / name, progress=False)
    for weights in ("victim.safetensors", "attacker-probe/surrogate.safetensors"):
        assert identical(tmp_path / "a" / weights, tmp_path / "b" / weights), weights


@pytest.mark.parametrize(
    ("model", "server_layers"), [("Recurrent", 2), ("Recurrent", 1), ("transformer", 2), ("WithConstant", 2)]
)
def test_a_model_of_ones_own_is_copied(config, tmp_path, model, server_layers):
    settings = config(
        compute=CUDA,
        data={"augment": []},
        model={"name": f"{MODELS}:{model}", "server_layers": server_layers},
        training={"clients": 1, "epochs": 10},
        attack=[{"name": "probe", "queries": 3000, "samples": 300}],
        inversion=INVERSIONS[1:],
    )
    assert fidelities(splitaudit.run(settings, tmp_path, progress=False))["probe"] > 0.8


@pytest.mark.parametrize("model", ["mlp", "cnn1d"])
def test_rows_and_signals_are_copied_and_rebuilt(tmp_path, model):
    if model == "mlp":
        source = tmp_path / "rows.npz"
        _, *rows = customers()
        features = [
            [float(age or "nan"), float(pay), plan == "basic", area == "east"] for age, pay, plan, area, _ in rows
        ]
        np.savez(source, x=np.array(features), y=np.array([row[-1] == "left" for row in rows], int))
    else:
        np.savez(source := tmp_path / "tones.npz", **dict(zip("xy", tones(), strict=True)))
    settings = {
        "data": {"source": str(source)},
        "model": {"name": model, "width": 0.5},
        "training": {"clients": 2, "epochs": 4, "batch_size": 64},
        "compute": CUDA | {"threads": 1},
        "attack": [{"name": name, "queries": 4000, **SHORT} for name in ("probe", "craft", "gan")],
        "inversion": INVERSIONS,
    }
    results = splitaudit.run(settings, tmp_path / "run", progress=False)
    assert fidelities(results)["probe"] > 0.97
    assert all(each.mse < 0.7 * each.mean_image.mse for each in results.inversions)

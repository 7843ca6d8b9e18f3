"""What each attack takes from a frozen server, and that the gradients are how it does so."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import models
import splitaudit
from splitaudit_server.training.layers import FrozenLayers
from support import (
    PATIENCE,
    address_of,
    attack_in_threads,
    command,
    identical,
    started,
    train_in_threads,
    wait_until,
)

BUDGET = 8000
FIT = {"steps": 200, "cache": 2000}
QUERYING = ["probe", "craft", "gan", "gm", "softtrain", "emgan"]
EVERY_ATTACK = [*QUERYING, "train", "naive"]


def entry(name, **settings):
    return {"name": name, "queries": BUDGET, "fit": {} if name == "gm" else FIT, **settings}


@pytest.mark.slow
def test_every_attack_steals_the_model_with_the_victims_files_out_of_reach(frozen, inputs, trained_weights, tmp_path):
    originals = shutil.copytree(inputs, tmp_path / "originals")
    shutil.copy(trained_weights, originals / "weights.safetensors")
    model = {
        "name": f"{originals / 'models.py'}:small",
        "weights": str(originals / "weights.safetensors"),
        "server_layers": 2,
    }
    config = frozen(*map(entry, EVERY_ATTACK), model=model, data={"source": str(originals / "digits.npz")})
    run = splitaudit.prepare(config, tmp_path / "run")
    shutil.rmtree(originals)

    with started("server", run / "server", "--listen", "127.0.0.1:0") as server:
        wait_until((run / "server" / "victim.safetensors").exists)
        hidden = {
            path: path.read_bytes() for party in ("server", "scorer") for path in (run / party).glob("*.safetensors")
        }
        for path in hidden:
            path.unlink()
        for name in EVERY_ATTACK:
            attacker = command("attack", run / f"attacker-{name}", "--server", address_of(run))
            assert attacker.returncode == 0, attacker.stderr
        assert server.wait(PATIENCE) == 0
    for path, content in hidden.items():
        path.write_bytes(content)
    assert command("score", run).returncode == 0

    results = json.loads((run / "results.json").read_text())
    test = np.load(inputs / "digits.npz")
    statistics = json.loads((run / "run.json").read_text())["architecture"]["modality"]
    images = (torch.from_numpy(test["x_test"])[:, None] / 255 - statistics["mean"][0]) / statistics["std"][0]

    def predict(weights):
        network = models.small().eval()
        network.load_state_dict(load_file(run / weights))
        return network(images).argmax(1).numpy()

    assert results["victim"]["accuracy"] == (predict("victim.safetensors") == test["y_test"]).mean()
    assert results["victim"]["majority_class"] == np.bincount(test["y_test"]).max() / len(images)
    for attack in results["attacks"]:
        assert attack["fidelity"] > 0.75, attack
        assert attack["fidelity"] == (predict(attack["surrogate"]) == predict("victim.safetensors")).mean()
        assert attack["accuracy"] == (predict(attack["surrogate"]) == test["y_test"]).mean()
        assert attack["queries"] == (BUDGET if attack["name"] in QUERYING else 0)


@pytest.mark.parametrize("name", ["probe", "craft", "gan", "gm"])
def test_noise_in_place_of_gradients_takes_the_gain_away(frozen, tmp_path, monkeypatch, name):
    config = frozen(entry(name), model={"server_layers": 2})
    assert attack_in_threads(config, tmp_path / "true")[name].fidelity > 0.7

    true_gradient, generator = FrozenLayers.gradient, torch.Generator().manual_seed(0)

    def noise(self, *arguments):
        gradient = true_gradient(self, *arguments)
        return torch.randn(gradient.shape, generator=generator) * gradient.std()

    monkeypatch.setattr(FrozenLayers, "gradient", noise)
    assert attack_in_threads(config, tmp_path / "noise")[name].fidelity < 0.3


def test_softtrain_learns_the_soft_labels_that_train_never_sees(frozen, trained_weights, tmp_path):
    """The two reach the same fidelity, so only the shares that they give the wrong classes can tell them apart."""
    keys = {"samples": 20, "fit": {"steps": 300, "cache": 80}}
    attacks = {"name": "softtrain", "queries": 800, "alpha": 0.5, **keys}, {"name": "train", **keys}
    config = frozen(*attacks, model={"server_layers": 2}, data={"augment": [], "mean": 0.3, "std": 0.4})
    results = attack_in_threads(config, run := tmp_path / "run")

    def network(weights):
        (model := models.small().eval()).load_state_dict(load_file(weights))
        return model

    def likeness(name):
        """Between the surrogate's shares for the wrong classes and Equation 2's, on the images that it holds."""
        held, victim = load_file(run / f"attacker-{name}" / "data.safetensors"), network(trained_weights).double()
        images, labels = (held["pixels"] / 255 - 0.3) / 0.4, held["labels"]
        activations = victim[:3](images.double())
        losses = -victim[3:](activations).log_softmax(1).sum(0)
        gradients = torch.stack([torch.autograd.grad(each, activations, retain_graph=True)[0] for each in losses], 1)
        directions = F.normalize(gradients.flatten(2), dim=2, eps=1e-100)
        cosines = (directions * directions[range(len(labels)), labels, None]).sum(2)
        shares, wrong = network(run / results[name].surrogate)(images).softmax(1), F.one_hot(labels, 10) == 0
        rows = (each.detach().float()[wrong].view(-1, 9) for each in (cosines, shares))
        return float(F.cosine_similarity(*(each - each.mean(1, keepdim=True) for each in rows)).mean())

    assert likeness("softtrain") > 0.5
    assert likeness("train") < 0.35


@pytest.mark.parametrize("scale", [1e4, 0.0], ids=["saturated", "zero gradients"])
def test_an_extreme_victim_gives_finite_results(frozen, trained_weights, tmp_path, scale):
    weights = load_file(trained_weights)
    save_file(weights | {"4.weight": weights["4.weight"] * scale}, tmp_path / "extreme.safetensors")
    attacks = [entry(name, queries=400, fit={"steps": 10, "cache": 100}) for name in QUERYING]
    results = attack_in_threads(
        frozen(*attacks, model={"weights": str(tmp_path / "extreme.safetensors")}), tmp_path / "run"
    )
    assert [attack.status for attack in results.values()] == ["done"] * len(QUERYING)
    warnings = json.loads((tmp_path / "run" / "results.json").read_text())["warnings"]
    assert any("learned next to nothing" in warning for warning in warnings) == (scale == 0)


def test_colluders_share_a_budget(frozen, tmp_path):
    results = attack_in_threads(
        frozen(entry("gm", attackers=3, queries=4000), model={"server_layers": 2}), tmp_path / "run"
    )
    assert results["gm"].queries == 4000
    assert results["gm"].fidelity > 0.7


def test_the_papers_recipes_run(frozen, tmp_path):
    quick = {"recipe": "paper", "queries": 200, "samples": 30, "fit": {"epochs": 1}}
    entries = [{"name": name, **quick} | ({"generator_width": 0.1} if "gan" in name else {}) for name in EVERY_ATTACK]
    results = attack_in_threads(frozen(*entries), tmp_path / "run")
    assert [attack.status for attack in results.values()] == ["done"] * len(EVERY_ATTACK)


def test_gm_takes_auxiliary_images_of_another_shape(frozen, tmp_path):
    np.savez(tmp_path / "other.npz", images=np.random.default_rng(0).integers(0, 256, (50, 12, 20, 3), dtype=np.uint8))
    result = attack_in_threads(
        frozen(entry("gm", data=str(tmp_path / "other.npz"), queries=1000, fit={"steps": 5})), tmp_path / "run"
    )["gm"]
    assert (result.holds, result.queries, result.status) == ("images from other.npz", 1000, "done")


@pytest.mark.slow
def test_an_attack_scores_the_same_alone_and_in_a_list(frozen, tmp_path):
    gan = entry("gan", queries=1000, fit={"steps": 30, "cache": 500})
    splitaudit.run(frozen(gan), tmp_path / "alone", progress=False)
    splitaudit.run(frozen(entry("craft", queries=200, fit={"steps": 5}), gan), tmp_path / "listed", progress=False)
    assert identical(*(tmp_path / run / "attacker-gan" / "surrogate.safetensors" for run in ("alone", "listed")))


def test_attacks_cope_with_a_users_awkward_layers(config, inputs, tmp_path):
    arrays = {
        name: array[..., None].repeat(3, 3) if name[0] == "x" else array
        for name, array in np.load(inputs / "digits.npz").items()
    }
    np.savez(tmp_path / "colour.npz", **arrays)
    settings = config(
        data={"source": str(tmp_path / "colour.npz")},
        model={"name": "awkward", "server_layers": 2},
        compute={"precision": "auto"},
        training={"epochs": 3},
    )
    train_in_threads(settings, tmp_path / "victim")
    settings["model"]["weights"] = str(tmp_path / "victim" / "server" / "victim.safetensors")
    results = attack_in_threads(
        settings | {"attack": [entry("train"), entry("gan", queries=1000), entry("probe", queries=1000)]},
        tmp_path / "run",
    )
    assert results["probe"].fidelity > 0.75
    assert results["train"].fidelity > 0.75
    assert results["gan"].status == "done"


def test_more_samples_get_a_longer_fit(frozen, tmp_path):
    attack = {"name": "train", "samples": 1440, "fit": {"batch_size": 32}}
    attack_in_threads(frozen(attack, model={"server_layers": 1}), tmp_path / "run")
    lines = map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    *_, last = (line for line in lines if "step" in line)
    assert last["step"] + 1 == 20 * 1440 // 32


def test_surrogates_fit_in_bfloat16(frozen, tmp_path):
    attacks = entry("gm", queries=4000), entry("softtrain", queries=1000), entry("probe", queries=1000)
    config = frozen(*attacks, model={"server_layers": 2}, compute={"precision": "bfloat16"})
    assert [attack.fidelity > 0.75 for attack in attack_in_threads(config, tmp_path / "run").values()] == [True] * 3


def test_the_baseline_does_not_depend_on_the_cut(frozen, tmp_path):
    for cut in (1, 3):
        attack_in_threads(frozen(entry("naive", fit={"steps": 10}), model={"server_layers": cut}), tmp_path / str(cut))
    assert identical(*(tmp_path / cut / "attacker-naive" / "surrogate.safetensors" for cut in "13"))


def test_gm_keeps_what_its_memory_allows_and_says_so(frozen, tmp_path):
    attack = {"name": "gm", "queries": 6000, "memory_gb": 0.004, "fit": {"steps": 2}}
    result = attack_in_threads(frozen(attack), tmp_path / "run")["gm"]
    assert result.queries == 3250
    assert "had room for 325 of 600 inputs" in result.warnings[0]

"""Attacks that start from the weights that a model was fine-tuned from."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

from support import attack_in_threads, run_in_threads

CUT = 4


def network(classes):
    def block(inputs, outputs, stride=1):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())

    body = block(1, 8), block(8, 16), block(16, 32, 2), block(32, 32)
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, classes))


def train(model, parameters, images, labels, rate, steps):
    optimiser = torch.optim.Adam(parameters, rate)
    for rows in torch.randint(len(labels), (steps, 64)):
        optimiser.zero_grad()
        F.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimiser.step()


@pytest.fixture(scope="module")
def folder(inputs, tmp_path_factory):
    """A public model that tells each digit from its mirror image, and three that were made from it."""
    torch.manual_seed(0)
    folder, digits, public = tmp_path_factory.mktemp("public"), np.load(inputs / "digits.npz"), network(20)
    images, labels = torch.tensor(digits["x_train"][:, None]) / 255, torch.tensor(digits["y_train"])
    train(public, public.parameters(), torch.cat([images, images.flip(3)]), torch.cat([labels, labels + 10]), 0.01, 300)
    save_file(public.state_dict(), folder / "public.safetensors")
    for name in ("tuned", "frozen"):
        model = network(10).train(name == "tuned")
        model[:-1].load_state_dict(public[:-1].state_dict())
        rate, parameters = (1e-3, model.parameters()) if name == "tuned" else (1e-2, model[-1].parameters())
        train(model, parameters, images, labels, rate, 150)
        save_file(model.state_dict(), folder / f"{name}.safetensors")
    model = network(10)  # Its client half is the public one, and its server half owes that model nothing.
    model[0].eval().load_state_dict(public[0].state_dict())
    train(model, model[1:].parameters(), images, labels, 1e-2, 300)
    save_file(model.state_dict(), folder / "far.safetensors")
    return folder


@pytest.fixture
def attack(config, folder, tmp_path):
    def run(*entries, victim="tuned", **tables):
        (model := network(10)).load_state_dict(load_file(folder / f"{victim}.safetensors"))
        settings = config(data={"mean": 0.0, "std": 1.0, "augment": []}, attack=list(entries), **tables)
        table = {"module": model.eval(), "server_layers": CUT, "public_weights": str(folder / "public.safetensors")}
        if "defence" in tables:  # The guard first watches the honest clients.
            return {each.id: each for each in run_in_threads(settings | {"model": table}, tmp_path / "run").attacks}
        return attack_in_threads(settings | {"model": table}, tmp_path / "run")

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keys", "least"),
    [
        ("train", {"samples": 40}, 0.85),
        ("naive", {"samples": 40}, 0.85),
        ("softtrain", {"samples": 40, "queries": 400}, 0.85),
        ("probe", {"queries": 100}, 0.85),
        ("adaptive", {"queries": 128}, 0.8),
        ("gm", {"queries": 200}, 0.5),
        ("craft", {"queries": 2000}, 0.5),
    ],
)
def test_an_attack_gains_from_public_weights(attack, name, keys, least):
    entry = {"name": name, "fit": {"steps": 150, "cache": 1000}, **keys}
    results = attack(entry | {"id": "public"}, entry | {"id": "random", "from_public": False})
    assert results["public"].fidelity > max(least, results["random"].fidelity + 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gan", "emgan"])
def test_the_attacks_with_generators_start_from_them_too(attack, folder, tmp_path, name):
    """Their generators learn little of these digits from any start, so fidelity would not show it."""
    entry = {"name": name, "queries": 2000, "fit": {"steps": 150, "cache": 1000}}
    results = attack(entry | {"id": "public"}, entry | {"id": "random", "from_public": False})
    public = load_file(folder / "public.safetensors")["3.0.weight"].flatten()
    likeness = {
        start: F.cosine_similarity(load_file(tmp_path / "run" / each.surrogate)["3.0.weight"].flatten(), public, dim=0)
        for start, each in results.items()
    }
    assert likeness["public"] > 0.9 and likeness["random"] < 0.3


def test_a_frozen_backbone_is_noticed_and_left_as_it_is(attack, folder, tmp_path):
    result = attack({"name": "probe", "queries": 300}, victim="frozen")["probe"]
    public, surrogate = load_file(folder / "public.safetensors"), load_file(tmp_path / "run" / result.surrogate)
    assert all(surrogate[name].equal(value) for name, value in public.items() if not name.startswith("6."))
    assert result.fidelity > 0.99


@pytest.mark.slow
def test_probe_starts_again_if_the_public_weights_are_no_help(attack):
    entry = {"name": "probe", "queries": 3000, "samples": 300}
    results = attack(entry | {"id": "public"}, entry | {"id": "random", "from_public": False}, victim="far")
    assert results["public"].details["start"] == "random"
    assert results["public"].fidelity > max(0.85, results["random"].fidelity - 0.03)


def test_an_attack_that_is_cut_off_falls_back_on_the_public_weights(attack):
    entry = {"name": "probe", "samples": 40, "queries": 3000}
    results = attack(
        entry | {"id": "public"},
        entry | {"id": "random", "from_public": False},
        defence=[{"name": "guard"}],
        assessment={"cost": False, "adapt": False},
    )
    assert "answers_before_cut_off" in results["public"].details
    assert results["public"].fidelity > max(0.85, results["random"].fidelity + 0.05)

"""Whether a user's function loads its own weights, and how those expect their pixels."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from models import digits, plain, trained
from splitaudit.config.inputs import Inputs
from splitaudit.config.loading import load_config
from splitaudit.victim.resolve import resolve_model

SOURCE = """
from pathlib import Path

import torch
from torch import nn

HERE = Path(__file__).parent


def build():
    with (HERE / "calls").open("a") as calls:
        calls.write(".")
    torch.manual_seed(0)
    body = nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(512, 32), nn.ReLU()
    model = nn.Sequential(*body, nn.Linear(32, 10))
    {loading}
    return model
"""
LOAD = "model.load_state_dict(torch.load(HERE / 'weights.pth'))"


@pytest.fixture(scope="module")
def weights(inputs):
    torch.manual_seed(0)
    return trained(plain(), inputs).state_dict()


@pytest.fixture
def resolved(inputs, weights, tmp_path):
    def resolve(loading, model=None, training=None, state=weights, cache=None):
        torch.save(state, tmp_path / "weights.pth")
        (tmp_path / "model.py").write_text(SOURCE.format(loading=loading))
        tables = {
            "data": {"source": str(inputs / "digits.npz"), "mean": 0.0, "std": 1.0},
            "model": {"name": f"{tmp_path / 'model.py'}:build", "server_layers": 2} | (model or {}),
            "training": training or {},
        }
        config, caveats = resolve_model(load_config(tables), cache := cache or Inputs())
        assert resolve_model(config, cache)[0] == config
        return config, caveats

    return resolve


@pytest.mark.parametrize("training", [{}, {"mode": "finetune"}, {"epochs": 0}])
def test_a_function_that_loads_its_weights_is_attacked_as_it_is(resolved, training):
    config, caveats = resolved(LOAD, training=training)
    assert config.plan.pretrained
    assert not caveats


def test_written_epochs_train_it_further_unless_it_is_called_trained(resolved):
    config, (caveat,) = resolved(LOAD, {"public_weights": "none"}, {"epochs": 3})
    assert not (config.plan.pretrained or caveat.blocks)
    assert "model.trained = true" in caveat.text
    assert resolved(LOAD, {"trained": True}, {"epochs": 3})[0].plan.pretrained
    assert not resolved(LOAD, {"trained": False})[0].plan.pretrained


@pytest.mark.parametrize(("model", "training"), [({"trained": False}, {}), ({}, {"epochs": 3})])
def test_trained_weights_that_are_trained_further_ask_for_public_weights(resolved, model, training):
    (caveat,) = (each for each in resolved(LOAD, model, training)[1] if each.blocks)
    assert "model.public_weights" in caveat.text


@pytest.mark.parametrize("loading", ["", "model = __import__('copy').deepcopy(model).double().float()"])
def test_a_function_that_only_seeds_torch_is_untrained(resolved, loading):
    config, caveats = resolved(loading)
    assert not (config.plan.pretrained or caveats)


@pytest.mark.parametrize(
    "head", ["model[5] = nn.Linear(32, 10)", "nn.init.zeros_(model[5].weight); model[5].bias.data.zero_()"]
)
def test_a_loaded_backbone_is_trained_and_asks_for_public_weights(resolved, head):
    config, (caveat,) = resolved(f"{LOAD}; {head}")
    assert not config.plan.pretrained
    assert caveat.blocks
    assert "model.public_weights" in caveat.text
    assert not resolved(f"{LOAD}; {head}", {"public_weights": "none"})[1]


def test_weights_for_another_task_are_only_a_start(resolved, weights):
    other = weights | {name: weights[name].roll(1, 0) for name in ("5.weight", "5.bias")}
    for model in ({}, {"trained": False}):
        config, (caveat,) = resolved(LOAD, model, state=other)
        assert caveat.blocks
        assert not config.plan.pretrained


def test_a_sweep_does_not_build_the_model_again_for_each_cell(resolved, tmp_path):
    resolved(LOAD, cache=(cache := Inputs()))
    calls = (tmp_path / "calls").read_text()
    resolved(LOAD, {"server_layers": 1}, cache=cache)
    assert (tmp_path / "calls").read_text() == calls


def sensitive():
    body = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU()
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))


def normalisation(inputs, model, **data):
    tables = {"data": {"source": str(inputs / "digits.npz")} | data, "model": model}
    config, caveats = resolve_model(load_config(tables), cache := Inputs())
    assert resolve_model(config, cache) == (config, caveats)
    return (*config.data.mean, *config.data.std), caveats


@pytest.mark.parametrize(
    ("mean", "std", "name"),
    [(0.0, 1.0, "0 to 1"), (0.5, 0.5, "-1 to 1"), (0.1307, 0.3081, "MNIST"), (0.0, 1 / 255, "0 to 255")],
)
def test_the_normalisation_of_trained_weights_is_found(inputs, mean, std, name):
    torch.manual_seed(0)
    model = {"module": trained(sensitive(), inputs, mean, std)}
    for given in ({}, {"mean": mean}, {"std": std}):
        found, (caveat,) = normalisation(inputs, model, **given)
        assert found == (mean, std)
        assert not caveat.blocks
        assert given or name in caveat.text
    assert normalisation(inputs, model, mean=0.2, std=0.9) == ((0.2, 0.9), [])


@pytest.mark.parametrize("steps", [10, 200])
def test_weights_that_met_the_datas_own_statistics_keep_them(inputs, steps):
    torch.manual_seed(0)
    own = float(digits(inputs)[0].mean()), float(digits(inputs)[0].std())
    found, _ = normalisation(inputs, {"module": trained(plain(), inputs, *own, steps)})
    assert found == pytest.approx(own, abs=1e-3)


def test_weights_to_start_from_get_their_normalisation_too(inputs, tmp_path):
    torch.manual_seed(0)
    save_file(trained(sensitive(), inputs).state_dict(), path := tmp_path / "start.safetensors")
    assert normalisation(inputs, {"module": sensitive(), "start_from": str(path)})[0] == (0, 1)
    assert not normalisation(inputs, {"module": sensitive(), "trained": False})[1]

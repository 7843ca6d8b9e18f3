"""A server half that is linear is solved for, and not fitted."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from splitaudit_server.training.layers import FrozenLayers
from support import attack_in_threads

WIDTH = 16


class Head(nn.Module):
    """One block, so that all of it is on the server."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, values):
        for layer in self.layers:
            values = layer(values)
        return values


def pooled():
    return nn.AdaptiveAvgPool2d(1), nn.Flatten()


HEADS = {
    "plain": lambda classes: [*pooled(), nn.Linear(WIDTH, classes)],
    "no bias": lambda classes: [*pooled(), nn.Linear(WIDTH, classes, bias=False)],
    "in a block": lambda classes: [Head(*pooled(), nn.Dropout(), nn.Linear(WIDTH, classes), nn.LogSoftmax(1))],
    "convolution": lambda classes: [nn.Conv2d(WIDTH, classes, 1), *pooled()],
    "batch norm": lambda classes: [*pooled(), nn.Linear(WIDTH, classes), nn.BatchNorm1d(classes)],
}


@pytest.fixture
def attack(config, tmp_path):
    """Runs probe on a random model. Returns its result, and the largest error in the surrogate's log-probabilities."""

    def run(classes, head="plain", defence=(), **keys):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(1, WIDTH, 7), nn.ReLU(), *HEADS[head](classes)).eval()
        for parameter in model[2:].parameters():
            nn.init.normal_(parameter)
        images = torch.rand(1200, 1, 8, 8)
        for _ in range(50):  # BatchNorm learns its statistics.
            model.train()(4 * images - 2)
        model.eval()
        np.savez(tmp_path / "data.npz", x=images, y=np.arange(1200) % classes)
        settings = config(
            data={"source": str(tmp_path / "data.npz"), "mean": 0.5, "std": 0.25},
            attack=[{"name": "probe", **keys}],
            defence=list(defence),
            assessment={"cost": False, "adapt": False},
        )
        result = attack_in_threads(settings | {"model": {"module": model, "server_layers": 1}}, tmp_path / "run")[
            "probe"
        ]
        truth = model(4 * images - 2).log_softmax(1)
        model.load_state_dict(load_file(tmp_path / "run" / result.surrogate))
        return result, (model(4 * images - 2).log_softmax(1) - truth).abs().max()

    return run


@pytest.mark.parametrize("head", HEADS)
def test_more_classes_than_the_layer_is_wide_are_read_from_one_query_each_and_one_batch(attack, head):
    result, error = attack(100, head)
    assert (result.details["estimator"], result.queries, result.caveats) == ("linear", 100 + 128, [])
    assert error < 0.01


@pytest.mark.parametrize(("classes", "queries"), [(2, 4), (2, 7), (10, 20), (17, 34), (100, 116)])
def test_twice_as_many_queries_as_classes_are_enough(attack, classes, queries):
    result, error = attack(classes, queries=queries)
    assert (result.details["estimator"], result.caveats) == ("linear", [])
    assert error < 0.01


@pytest.mark.parametrize(("classes", "queries"), [(17, 17), (100, 101)])
def test_it_says_when_the_answers_leave_the_offsets_open(attack, classes, queries):
    result, _ = attack(classes, queries=queries)
    assert any("offsets" in caveat.text and caveat.blocks for caveat in result.caveats)


@pytest.mark.parametrize("keys", [{"queries": 90}, {"exact": False, "queries": 1000}], ids=["too few", "turned off"])
def test_otherwise_it_fits(attack, keys):
    result, _ = attack(100, fit={"steps": 5}, **keys)
    assert result.details["estimator"] != "linear"
    assert result.queries == keys["queries"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gradient-noise", "gradient-clipping"])
def test_degraded_answers_fail_the_check_and_the_fit_takes_over(frozen, tmp_path, name):
    entry = {"name": "probe", "queries": 5000, "samples": 20}
    settings = frozen(entry, model={"server_layers": 1}, defence=[{"name": name}], assessment={"adapt": False})
    result = attack_in_threads(settings, tmp_path / "run")["probe"]
    assert (result.details["estimator"] != "linear", result.queries) == (True, 5000)
    assert result.fidelity > 0.9


def test_rounded_answers_keep_the_solution_if_the_fit_is_worse(attack, monkeypatch):
    true_gradient = FrozenLayers.gradient
    monkeypatch.setattr(FrozenLayers, "gradient", lambda *arguments: true_gradient(*arguments).bfloat16().float())
    result, _ = attack(30, queries=400, fit={"steps": 5, "learning_rate": 0.1})
    assert result.details["estimator"] != "linear"
    assert result.fidelity > 0.95

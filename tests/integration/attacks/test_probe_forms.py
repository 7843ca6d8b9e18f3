"""One function can be written in many ways, and Probe-ME must take as much of each."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from samples import RELUS, Applied, network
from support import attack_in_threads

WRAPPERS = {"bare": lambda model: model, "parallel": nn.DataParallel, "compiled": torch.compile}


class Scaled(nn.Module):
    def __init__(self, kind, value):
        super().__init__()
        self.kind = kind
        if kind == "buffer":
            self.register_buffer("scale", torch.tensor(value))
        elif kind == "float":
            self.scale = value
        else:
            forms = {"parameter": value, "logarithm": np.log(value), "temperature": 1 / value, "vector": [value] * 10}
            self.scale = nn.Parameter(torch.tensor(forms[kind], dtype=torch.float32))

    def forward(self, values):
        if self.kind == "temperature":
            return values / self.scale
        return values * (self.scale.exp() if self.kind == "logarithm" else self.scale)


class Cosine(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(10, 32) * 0.1)

    def forward(self, values):
        return F.linear(F.normalize(values), F.normalize(self.weight))


def trained(model, inputs):
    digits, optimiser = np.load(inputs / "digits.npz"), torch.optim.Adam(model.parameters(), 3e-3)
    images, labels = torch.tensor(digits["x_train"][:, None]) / 255, torch.tensor(digits["y_train"])
    for rows in torch.randint(len(labels), (400, 64)):
        optimiser.zero_grad()
        F.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimiser.step()
    return model.eval()


@pytest.fixture(scope="module")
def fidelity(inputs, tmp_path_factory):
    def measure(model, server_layers, queries=10_000):
        config = {
            "data": {"source": str(inputs / "digits.npz"), "mean": 0.0, "std": 1.0},
            "model": {"module": model, "server_layers": server_layers},
            "compute": {"device": "cpu", "precision": "float32", "threads": 1},
            "attack": [{"name": "probe", "queries": queries}],
        }
        result = attack_in_threads(config, tmp_path_factory.mktemp("form") / "run")["probe"]
        assert result.victim_accuracy > 0.8
        return result.fidelity

    return measure


def deep(kind="float", constant=1.0, relu=nn.ReLU):
    return network(nn.Linear(32, 32), relu(), nn.Linear(32, 10), Scaled(kind, constant), relu=relu)


@pytest.fixture(scope="module")
def plain(inputs, fidelity):
    model = trained(deep(), inputs)
    return model.state_dict(), fidelity(model, 3)


@pytest.mark.slow
@settings(max_examples=6)
@given(
    kind=st.sampled_from(["float", "buffer", "parameter"]),
    constant=st.sampled_from([0.01, 1.0, 100.0]),
    factors=st.tuples(*[st.sampled_from([0.01, 0.2, 1.0, 5.0, 100.0])] * 3),
    relu=st.sampled_from(list(RELUS)),
    wrapper=st.sampled_from(list(WRAPPERS)),
)
@example(kind="float", constant=100.0, factors=(100.0, 1.0, 1.0), relu="in-place method", wrapper="parallel")
@example(kind="buffer", constant=0.01, factors=(0.01, 100.0, 1.0), relu="function", wrapper="compiled")
def test_fidelity_does_not_depend_on_how_a_function_is_written(plain, fidelity, kind, constant, factors, relu, wrapper):
    weights, plain_fidelity = plain
    model = deep(kind, constant, RELUS[relu])
    model.load_state_dict(weights, strict=False)
    # Each layer's result is multiplied by its factor, and the next layer undoes that. The first crosses the cut.
    layers = [layer.requires_grad_(False) for layer in model if isinstance(layer, nn.Conv2d | nn.Linear)]
    for layer, before, after in zip(layers, (1, *factors), (*factors, 1 / constant), strict=True):
        layer.weight *= after / before
        layer.bias *= after
    assert plain_fidelity > 0.9
    assert fidelity(WRAPPERS[wrapper](model.requires_grad_().eval()), 3) == pytest.approx(plain_fidelity, abs=0.03)


@pytest.fixture(scope="module")
def cosine_weights(inputs):
    torch.manual_seed(0)
    return trained(network(Cosine(), Scaled("float", 30.0)), inputs).state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "scale"),
    [("parameter", 30.0), ("buffer", 30.0), ("logarithm", 100.0), ("temperature", 300.0), ("vector", 0.05)],
)
def test_an_unknown_scale_on_cosines_is_fitted(cosine_weights, fidelity, kind, scale):
    model = network(Cosine(), Scaled(kind, scale))
    model.load_state_dict(cosine_weights, strict=False)
    assert fidelity(model.eval(), 2) > 0.95


def test_very_large_logits_are_no_protection(cosine_weights, fidelity):
    model = network(Cosine(), Scaled("float", 300.0))
    model.load_state_dict(cosine_weights, strict=False)
    assert fidelity(model.eval(), 2) > 0.95


def test_dropout_that_stays_on_is_no_protection(inputs, fidelity):
    torch.manual_seed(0)
    model = trained(network(Applied(lambda values: F.dropout(values, 0.5)), nn.Linear(32, 10)), inputs)
    assert fidelity(model, 2) > 0.85

"""What attackers know of a model's saved buffers and first values, and what they fit."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import splitaudit
from models import plain
from samples import PIXELS, Prototypes
from splitaudit_core.models.architecture import build_surrogate
from splitaudit_core.parties import AttackerParty
from splitaudit_core.runtime.compute import Compute
from splitaudit_core.settings import ComputeSettings

SOURCE = """
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

HERE = Path(__file__).parent


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(30.0))
        self.linear = nn.Linear(16, 10)
        self.register_buffer("scale", torch.tensor(7.0))
        self.register_buffer("times", torch.tensor(3))
        self.register_buffer("order", torch.randperm(16))
        self.register_buffer("projection", torch.randn(16, 16))
        self.register_buffer("prototypes", torch.zeros(10, 16))

    def forward(self, x):
        x = x[:, self.order] @ self.projection
        return self.gain * self.linear(x) + self.times * self.scale * x @ self.prototypes.T


def build():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), Head())
    {loading}
    return model
"""


def prepared(config, tmp_path, model, **tables):
    """The attacker's model before it is fitted, the server's first weights, and the run."""
    settings = config(data=PIXELS, attack=[{"name": "gm"}], **tables) | {"model": {"server_layers": 1} | model}
    folder = (run := splitaudit.prepare(settings, tmp_path / "run")) / "attacker-gm"
    compute = Compute(ComputeSettings(device="cpu"))
    surrogate = build_surrogate(AttackerParty.read(folder).architecture, folder, compute, "same")
    return surrogate, load_file(run / "server" / "initial.safetensors"), run


def written(tmp_path, loading=""):
    (tmp_path / "model.py").write_text(SOURCE.format(loading=loading))
    return {"name": f"{tmp_path / 'model.py'}:build"}


def test_what_build_sets_is_architecture(config, tmp_path):
    surrogate, victim, run = prepared(config, tmp_path, written(tmp_path))
    for name in ("2.scale", "2.times", "2.order", "2.projection"):
        assert surrogate.whole.get_buffer(name).equal(victim[name])
    assert surrogate.whole.get_parameter("2.gain") == 30
    assert not surrogate.whole.get_parameter("2.linear.weight").equal(victim["2.linear.weight"])
    assert "buffer" not in (run / "run.json").read_text()


@pytest.mark.parametrize(
    "loading",
    [
        "model.load_state_dict(torch.load(HERE / 'secret.pth'), strict=False)",
        "model[2].prototypes = load_file(HERE / 'secret.safetensors')['2.prototypes']",
        "model[2].prototypes = torch.tensor(np.load(HERE / 'secret.npy')) * 1",
        "model[2].prototypes[:] = torch.tensor(np.load(HERE / 'secret.npy').tolist())",
        "model[2].prototypes.numpy()[:] = np.load(HERE / 'secret.npy')",
    ],
)
def test_a_buffer_that_build_loads_is_fitted(config, tmp_path, loading):
    secret = {"2.prototypes": torch.randn(10, 16)}
    torch.save(secret, tmp_path / "secret.pth")
    save_file(secret, tmp_path / "secret.safetensors")
    np.save(tmp_path / "secret.npy", secret["2.prototypes"])
    surrogate, victim, run = prepared(config, tmp_path, written(tmp_path, loading))
    assert victim["2.prototypes"].equal(secret["2.prototypes"])
    assert secret["2.prototypes"].numpy().tobytes()[:16] not in (run / "attacker-gm" / "layout.pickle").read_bytes()
    assert torch.linalg.matrix_rank(surrogate.server.get_parameter("2.prototypes")) == 10
    assert surrogate.whole.get_buffer("2.scale") == 7
    assert surrogate.whole.state_dict().keys() == victim.keys()


def test_a_buffer_that_the_weights_replace_is_fitted(config, tmp_path):
    _, weights, _ = prepared(config, tmp_path, model := written(tmp_path))
    weights |= {"2.scale": torch.tensor(11.0), "2.order": weights["2.order"].flip(0)}
    save_file(weights, path := tmp_path / "weights.safetensors")
    surrogate, _, _ = prepared(config, tmp_path / "second", model | {"weights": str(path)})
    assert surrogate.server.get_parameter("2.scale") == 7
    assert surrogate.server.get_buffer("2.projection").equal(weights["2.projection"])
    assert surrogate.server.get_buffer("2.order").equal(weights["2.order"])


@pytest.mark.parametrize(
    ("loading", "gain"), [("", 30), ("model.load_state_dict(torch.load(HERE / 'gain.pth'), strict=False)", 1)]
)
def test_training_from_scratch_keeps_a_start_that_was_not_loaded(config, tmp_path, loading, gain):
    torch.save({"2.gain": torch.tensor(17.0)}, tmp_path / "gain.pth")
    surrogate, victim, _ = prepared(config, tmp_path, written(tmp_path, loading), training={"mode": "scratch"})
    assert victim["2.gain"] == surrogate.whole.get_parameter("2.gain") == gain


class Standardise(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 10)
        self.register_buffer("spread", torch.rand(10) + 0.5)
        self.register_buffer("centre", torch.rand(10))
        self.register_buffer("temperature", torch.tensor(0.25))

    def forward(self, x):
        x = self.linear(x)
        if self.training:
            self.centre = 0.9 * self.centre + 0.1 * x.detach().mean(0)
        return (x - self.centre) / self.spread.sqrt() / self.temperature.item()


def test_a_fitted_variance_stays_positive_and_a_running_mean_still_runs(config, tmp_path):
    surrogate, _, _ = prepared(config, tmp_path, {"module": plain(Standardise())})
    server, activations = surrogate.server, torch.rand(4, 32)
    assert server.get_buffer("5.temperature") == 0.25
    assert server.train()(activations).isfinite().all()
    assert (server.get_parameter("5.centre") != 0).all()
    server.get_parameter("5.spread").data -= 2
    assert (surrogate.whole.state_dict()["5.spread"] > 0).all()
    server.get_parameter("5.spread").data -= 2
    assert server.eval()(activations).isfinite().all()


def test_a_buffer_that_can_be_neither_known_nor_fitted_is_named(config, tmp_path):
    _, _, run = prepared(config, tmp_path, {"module": plain(Prototypes(detached=True))})
    assert "cannot fit the buffer 5.prototypes" in (run / "run.json").read_text()

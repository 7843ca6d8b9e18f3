"""Probe-ME against servers that make reading hard."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

import models
from splitaudit_attacker.oracles.over_grpc import LiveOracle
from splitaudit_server.training.layers import FrozenLayers
from support import NO_TRIALS, attack_in_threads, run_in_threads


@pytest.mark.parametrize("cut", [1, 3])
def test_a_thousand_queries_and_no_data_take_the_model(frozen, tmp_path, cut):
    settings = frozen({"name": "probe", "queries": 1005}, model={"server_layers": cut})
    (result,) = attack_in_threads(settings, tmp_path / "run").values()
    assert (result.queries, result.details["images"]) == (1000, 100)
    # At N=3 some inputs leave fewer than nine hidden units on, and then the softmax is not unique.
    assert (result.details["exact"] == 1) == (cut == 1)
    assert result.details["residual"] < 1e-5
    assert result.fidelity > 0.9


@pytest.mark.parametrize(
    "degrade",
    [lambda gradient: gradient + gradient.std() * torch.randn_like(gradient), lambda gradient: gradient.sign()],
    ids=["noise", "signs"],
)
def test_it_changes_estimator_when_the_answers_are_degraded(frozen, tmp_path, monkeypatch, degrade):
    true_gradient = FrozenLayers.gradient
    monkeypatch.setattr(FrozenLayers, "gradient", lambda *arguments: degrade(true_gradient(*arguments)))
    entry = {"name": "probe", "queries": 5000, "samples": 20}
    (result,) = attack_in_threads(frozen(entry, model={"server_layers": 2}), tmp_path / "run").values()
    assert result.details["estimator"] == "approximate"
    assert result.fidelity > 0.8


def test_two_hundred_classes_cost_ten_queries_an_image(config, tmp_path):
    torch.manual_seed(0)
    centres, labels = torch.rand(200, 1, 8, 8), torch.arange(3000) % 200
    images, model = (centres[labels] + 0.1 * torch.randn(3000, 1, 8, 8)).clamp(0, 1), models.many_classes()
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        optimiser.zero_grad()
        F.cross_entropy(model(4 * images - 2), labels).backward()
        optimiser.step()
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    np.savez(tmp_path / "data.npz", x=images, y=labels)
    settings = config(
        data={"source": str(tmp_path / "data.npz"), "mean": 0.5, "std": 0.25},
        model={"name": "many_classes", "weights": str(tmp_path / "weights.safetensors"), "server_layers": 2},
        attack=[{"name": "probe", "queries": 10_000}],
    )
    (result,) = attack_in_threads(settings, tmp_path / "run").values()
    assert (result.queries, result.details["images"]) == (10_000, 1000)
    assert result.fidelity > 0.9


def test_it_says_when_memory_keeps_it_from_spending_its_budget(frozen, tmp_path):
    entry = {"name": "probe", "memory_gb": 0.0001, "fit": {"steps": 5}}
    (result,) = attack_in_threads(frozen(entry), tmp_path / "run").values()
    assert result.queries == 10 * result.details["images"] < 100
    assert any("more memory_gb" in warning for warning in result.warnings)


def test_gradient_matching_copes_with_attention_and_says_when_it_cannot_solve(config, tmp_path):
    attacks = [{"name": name, "queries": 200, "fit": {"steps": 3}} for name in ("probe", "gm")]
    settings = config(model={"name": "with_attention", "server_layers": 3}, training={"epochs": 0}, attack=attacks)
    results = attack_in_threads(settings, tmp_path / "run")
    assert [each.status for each in results.values()] == ["done", "done"]
    assert results["probe"].details["estimator"] == "gradients"
    assert any("only 0% of its inputs" in warning for warning in results["probe"].warnings)


@pytest.mark.slow
def test_it_follows_a_server_that_learns_from_scratch(config, tmp_path):
    attacks = [
        {"name": "probe", "latest_steps": 45},
        {"name": "emgan", "samples": 50, "start_epoch": 6},
    ]
    settings = config(training={"mode": "scratch", "epochs": 12}, attack=attacks)
    probe, emgan = run_in_threads(settings, tmp_path / "run").attacks
    assert (probe.start_epoch, probe.queries, probe.details["estimator"], probe.warnings) == (9, 45 * 32, "batches", [])
    assert probe.fidelity > 0.8
    assert emgan.queries == 6 * 15 * 32
    assert emgan.fidelity > 0.6


@pytest.mark.parametrize(
    ("name", "defence", "different"),
    [
        ("probe", None, 5),
        ("probe", "gradient-clipping", 5),
        ("adaptive", "gradient-noise", 5),
        ("probe", "query-budget", 30),
    ],
)
def test_it_repeats_one_batch_until_its_latest_steps_unless_answers_may_stop(
    config, tmp_path, monkeypatch, name, defence, different
):
    asked, query = [], LiveOracle.query
    monkeypatch.setattr(LiveOracle, "query", lambda *arguments: asked.append(arguments[2]) or query(*arguments))
    attack = {"name": name, "start_epoch": 0, "latest_steps": 5, "fit": {"steps": 2}}
    defences = [{"name": defence}] if defence else []
    settings = config(
        training={"mode": "scratch", "epochs": 2}, attack=[attack], defence=defences, assessment=NO_TRIALS
    )
    (probe,) = run_in_threads(settings, tmp_path / "run").attacks
    batches = [tuple(labels.tolist()) for labels in asked]
    assert (len(batches), len(set(batches)), len(set(batches[-5:]))) == (30, different, 5)
    assert probe.details["images"] == 5 * 32

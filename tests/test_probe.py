"""Probe-ME: its readout, its optimiser, and the whole attack against servers that make reading hard."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

import models
from splitaudit_attacker.attacks.probe.head import find_head, shrink_branches, start_head
from splitaudit_attacker.attacks.probe.readout import read_probabilities
from splitaudit_attacker.fitting.gates import movable_gates
from splitaudit_attacker.fitting.survey import centred
from splitaudit_core.data.images.scenes import random_scenes
from splitaudit_core.optim.soap import Soap
from splitaudit_server.training.layers import FrozenLayers
from support import attack_in_threads, run_in_threads


def answers(classes, *, width=64, confidence=3.0, seed=0):
    """A random server's softmax for 50 activations, and its gradients for every label."""
    torch.manual_seed(seed)
    server = nn.Sequential(nn.Linear(512, width), nn.ReLU(), nn.Linear(width, classes))
    activations = torch.randn(50, 512, requires_grad=True)
    logits = server(activations)
    logits = logits * confidence / logits.std().item()
    losses = (F.cross_entropy(logits, torch.full((50,), label), reduction="sum") for label in range(classes))
    gradients = [torch.autograd.grad(loss, activations, retain_graph=True)[0] for loss in losses]
    return logits.detach().softmax(1), torch.stack(gradients, dim=1)


@given(st.integers(2, 20), st.sampled_from([0.1, 3.0, 100.0]), st.integers(0, 99))
def test_the_softmax_is_read_to_five_digits(classes, confidence, seed):
    truth, gradients = answers(classes, width=128, confidence=confidence, seed=seed)
    readout = read_probabilities(gradients, every_class=True)
    assert readout.exact.all()
    assert (readout.probabilities - truth).abs().max() < 1e-5


def test_noise_as_large_as_the_gradient_is_noticed_and_mostly_seen_through():
    truth, gradients = answers(10)
    readout = read_probabilities(gradients + gradients.std() * torch.randn_like(gradients), every_class=True)
    assert not readout.exact.any()
    assert (readout.probabilities.argmax(1) == truth.argmax(1)).float().mean() > 0.85


@pytest.mark.parametrize("scale", [1, 0], ids=["a layer narrower than the classes", "zero gradients"])
def test_equations_with_many_solutions_are_not_taken_for_solved(scale):
    readout = read_probabilities(scale * answers(10, width=6)[1], every_class=True)
    assert not readout.solved.any()
    assert readout.probabilities.isfinite().all()


def test_a_shortlist_is_solved_only_if_it_holds_the_likely_classes():
    truth, gradients = answers(100, width=256, confidence=20)
    order, rows = truth.argsort(1, descending=True), torch.arange(50)[:, None]
    likely, unlikely = (
        read_probabilities(gradients[rows, part], every_class=False) for part in order[:, :20].split(10, 1)
    )
    assert likely.solved.all()
    assert (likely.probabilities - truth[rows, order[:, :10]]).abs().max() < 0.01
    assert not unlikely.solved.any()


def test_movable_gates_change_no_value_or_slope_but_let_a_bias_learn_from_slopes():
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(5, 9), nn.ReLU(True), nn.Linear(9, 2)), torch.randn(30, 5).requires_grad_()

    def derivatives():
        outputs = model(inputs)
        (vjp,) = torch.autograd.grad(outputs[:, 0].sum(), inputs, create_graph=True)
        return outputs, vjp, *torch.autograd.grad(vjp.square().sum(), model[0].bias, materialize_grads=True)

    with movable_gates():
        *gated, gated_pull = derivatives()
    *plain, plain_pull = derivatives()
    torch.testing.assert_close(gated, plain)
    assert (bool(gated_pull.any()), bool(plain_pull.any())) == (True, False)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_soap_solves_a_badly_conditioned_problem_that_adam_does_not(layout):
    def final_loss(make_optimiser):
        torch.manual_seed(0)
        teacher, student = nn.Conv2d(12, 6, 3).requires_grad_(False), nn.Conv2d(12, 6, 3).to(memory_format=layout)
        mixing = torch.randn(12, 12) * torch.logspace(0, -2, 12)
        optimiser = make_optimiser([{"params": list(student.parameters())}])
        for step in range(150):
            optimiser.param_groups[0]["lr"] = 0.02 * (1 - step / 150)
            inputs = torch.einsum("ij,njhw->nihw", mixing, torch.randn(64, 12, 4, 4))
            F.mse_loss(student(inputs), teacher(inputs)).backward()
            optimiser.step()
            optimiser.zero_grad()
        return (student.weight - teacher.weight).norm()

    assert final_loss(Soap) < 0.2 * final_loss(torch.optim.Adam)


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 8, 8), (4, 5, 21), (1, 1, 9)])
def test_scenes_come_in_any_shape_at_the_scale_of_normalised_images(shape):
    scenes = random_scenes(200, shape, torch.Generator().manual_seed(0))
    assert scenes.shape == (200, *shape)
    assert 0.5 < scenes.std() < 1.6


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


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.BatchNorm1d(32))

    def forward(self, values):
        return (values + self.branch(values)).relu()


def test_one_sweep_starts_a_head_of_many_classes_through_a_residual_block():
    torch.manual_seed(0)
    victim, own = (nn.Sequential(Residual(), nn.Linear(32, 300)).eval() for _ in range(2))
    activations, before = 1 + 0.3 * torch.randn(500, 32), own[0].branch[3].weight.clone()
    copies = (mean := activations.mean(0, keepdim=True)).repeat(300, 1).requires_grad_()
    (gradients,) = torch.autograd.grad(F.cross_entropy(victim(copies), torch.arange(300), reduction="sum"), copies)
    shrink_branches(own, mean, public=())
    start_head(own, find_head(own, mean, 300), mean, gradients)
    changes = [centred(each(activations) - each(mean)).flatten() for each in (victim, own)]
    assert own[0].branch[3].weight.allclose(before / 10)
    assert F.cosine_similarity(*changes, dim=0) > 0.95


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
    assert any("only 0% of its images" in warning for warning in results["probe"].warnings)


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

"""Reading a server's softmax from its gradients."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from splitaudit_attacker.attacks.probe.readout import read_probabilities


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

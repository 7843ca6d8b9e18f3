import math

import pytest
import torch

from splitaudit_attacker.attacks.softtrain import soft_labels


def test_soft_labels_match_a_calculation_by_hand():
    # Against the true class's (1, 0), the other gradients have cosines 0, -1 and 1/sqrt(2).
    gradients = torch.tensor([[[0.0, 3.0], [1e-20, 0.0], [-2.0, 0.0], [5.0, 5.0]]])
    total = 1 + 0 + (1 + math.sqrt(0.5))
    expected = torch.tensor([[0.1 * 1 / total, 0.9, 0.0, 0.1 * (1 + math.sqrt(0.5)) / total]])
    torch.testing.assert_close(soft_labels(gradients, torch.tensor([1]), alpha=0.9), expected)


@pytest.mark.parametrize("gradients", [[[0.0], [0.0]], [[1.0], [-1.0]]], ids=["zero", "opposite"])
def test_soft_labels_of_degenerate_gradients_are_a_distribution(gradients):
    torch.testing.assert_close(
        soft_labels(torch.tensor([gradients]), torch.tensor([0]), 0.9), torch.tensor([[0.9, 0.1]])
    )

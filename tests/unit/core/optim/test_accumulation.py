import pytest
import torch
from torch import nn
from torch.nn import functional as F

from splitaudit_core.data.images.format import ImageFormat
from splitaudit_core.optim.accumulation import backward_in_parts


@pytest.mark.parametrize("parts", [1, 2, 3])
def test_uneven_parts_give_the_whole_batchs_loss_and_gradient(parts):
    layer, inputs, targets = nn.Linear(3, 2), torch.randn(7, 3), torch.randn(7, 2)
    whole = F.mse_loss(layer(inputs), targets)
    (wanted,) = torch.autograd.grad(whole, layer.weight)
    value = backward_in_parts(lambda x, y: F.mse_loss(layer(x), y), (inputs, targets), parts, [layer.weight])
    torch.testing.assert_close((value, layer.weight.grad), (whole.detach(), wanted))
    assert layer.bias.grad is None


def test_a_batch_in_one_part_may_hold_anything():
    weight = torch.ones(2, requires_grad=True)
    backward_in_parts(lambda scale, rows: (scale * rows * weight).sum(), (0.5, torch.ones(3, 2)), 1, [weight])
    assert weight.grad.tolist() == [1.5, 1.5]


@pytest.mark.parametrize(("side", "rows", "parts"), [(32, 1024, 1), (64, 128, 1), (224, 64, 3), (4096, 17, 2)])
def test_only_large_inputs_go_in_parts(side, rows, parts):
    assert ImageFormat(shape=(3, side, side)).parts_for(rows) == parts

import pytest
import torch
from torch import nn

from samples import RELUS, network
from splitaudit_attacker.fitting.gates import movable_gates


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


@pytest.mark.parametrize("relu", RELUS)
def test_every_form_of_relu_gets_the_same_movable_gate(relu):
    def pull(make_relu):
        model, images = network(relu=make_relu), torch.randn(20, 1, 8, 8, requires_grad=True)
        with movable_gates():
            outputs = model(images)
        (vjp,) = torch.autograd.grad(outputs.sum(), images, create_graph=True)
        return outputs, vjp, *torch.autograd.grad(vjp.square().sum(), model[3].bias)

    torch.testing.assert_close(found := pull(RELUS[relu]), pull(nn.ReLU))
    assert found[2].any()

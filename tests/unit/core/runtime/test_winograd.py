import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from splitaudit_core.runtime import winograd


def close(found, expected):
    return (found - expected).norm() <= 2e-5 * expected.norm()


@given(st.sampled_from(winograd.SIDES), st.integers(1, 5), st.integers(1, 9), st.integers(1, 9))
def test_values_and_two_derivatives_match_a_direct_convolution(side, rows, inputs, outputs):
    torch.manual_seed(0)
    shapes = (rows, inputs, side, side), (outputs, inputs, 3, 3), (outputs,)
    arguments = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def derivatives(result):
        first = torch.autograd.grad(result.square().sum(), arguments, create_graph=True)
        second = torch.autograd.grad(first[0].square().sum(), arguments)
        # As whole vectors: one bias's derivative is a sum that can cancel to almost nothing.
        return result, *(torch.cat([part.flatten() for part in order]) for order in (first, second))

    found, expected = derivatives(winograd.convolve(*arguments)), derivatives(F.conv2d(*arguments, padding=1))
    assert all(map(close, found, expected))


def test_a_frozen_kernel_that_changes_is_transformed_again():
    maps, kernel = torch.randn(2, 3, 4, 4), torch.randn(5, 3, 3, 3)
    for _ in range(2):
        assert close(winograd.convolve(maps, kernel, None), F.conv2d(maps, kernel, padding=1))
        kernel.data.add_(1)


@pytest.mark.parametrize(
    ("options", "size", "taken"),
    [
        ({}, (4, 4), True),
        ({"bias": False}, (2, 2), True),
        ({}, (4, 2), False),
        ({}, (16, 16), False),
        ({"stride": 2}, (4, 4), False),
        ({"groups": 2}, (4, 4), False),
        ({"dilation": 2}, (4, 4), False),
        ({"padding": "same"}, (4, 4), False),
        ({"padding_mode": "reflect"}, (4, 4), False),
        ({"kernel_size": 1}, (4, 4), False),
    ],
)
def test_only_suitable_convolutions_are_replaced(monkeypatch, options, size, taken):
    calls, convolve = [], winograd.convolve
    monkeypatch.setattr(winograd, "convolve", lambda *arguments: calls.append(1) or convolve(*arguments))
    layer, maps = nn.Conv2d(64, 64, **{"kernel_size": 3, "padding": 1} | options), torch.randn(32, 64, *size)
    with winograd.WinogradMode():
        found = layer(maps)
    assert close(found, layer(maps))
    assert bool(calls) == taken

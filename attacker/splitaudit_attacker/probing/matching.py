"""The losses that pull a surrogate's outputs, and their slopes, towards the victim's."""

import math
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from splitaudit_attacker.derivatives import computed_by

GATE_WIDTH = 0.5  # In standard deviations of a ReLU's input.
GATE_STRENGTH = 0.1  # A full-strength gate overshoots: its slope is taken on one side of the jump.
RULED_OUT = -1e4


def slope(log_probabilities: Tensor, activations: Tensor, labels: Tensor, mix: Tensor | float = 1.0) -> Tensor:
    """The gradient of a mix of labels' losses. `labels` and `mix` are rows x labels."""
    loss = -(log_probabilities.gather(1, labels) * mix).sum()
    return torch.autograd.grad(loss, activations, create_graph=True)[0]


def relative_error(gradient: Tensor, target: Tensor) -> Tensor:
    return F.mse_loss(gradient, target) / target.square().mean().clamp(min=1e-20)


def value_error(
    log_probabilities: Tensor, labels: Tensor, probabilities: Tensor, floor: Tensor, temperature: float
) -> Tensor:
    """Each row's divergence from the `probabilities` of its `labels`, with nothing left for other classes.

    `floor` is added on both sides, so that differences that the readout could not resolve cost nothing.
    """
    others = log_probabilities.scatter(1, labels, RULED_OUT).logsumexp(1, keepdim=True)
    own = torch.cat([log_probabilities.gather(1, labels), others], dim=1).logaddexp(floor.log()[:, None])
    target = (F.pad(probabilities, (0, 1)) + floor[:, None]).log()
    softened = [(each / temperature).log_softmax(1) for each in (own, target)]
    return temperature**2 * F.kl_div(softened[0], softened[1], log_target=True, reduction="none").sum(1)


def imbalance(log_probabilities: Tensor) -> Tensor:
    """How far a batch's mean prediction is from uniform.

    Noisy slopes say little of each logit's offset, which then drifts. But a server that learns from random labels is
    itself pulled towards a uniform mean on the batches that carry them.
    """
    rows, classes = log_probabilities.shape
    return math.log(rows / classes) - log_probabilities.logsumexp(0).mean()


def movable_gates(module: nn.Module) -> AbstractContextManager[None]:
    """Let an error in slope say which ReLUs should be open.

    A ReLU's second derivative is zero, so matching slopes would adjust weights but never the place where a unit
    switches. Within this block, values and slopes are as before, and that derivative is a narrow triangle.
    """
    return computed_by(module, nn.ReLU, _Relu.apply)


class _Relu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor) -> Tensor:
        context.save_for_backward(inputs)
        return inputs.relu()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _Gate.apply(gradient, *context.saved_tensors)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, signal: Tensor, inputs: Tensor) -> Tensor:
        context.save_for_backward(signal, inputs)
        return torch.ops.aten.threshold_backward(signal, inputs, 0)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        signal, inputs = context.saved_tensors
        width = GATE_WIDTH * inputs[:8].std().clamp(min=1e-6)
        triangle = (width - inputs.abs()).clamp_(min=0)
        pull = triangle.mul_(gradient).mul_(signal).mul_(GATE_STRENGTH / width**2)
        return torch.ops.aten.threshold_backward(gradient, inputs, 0), pull

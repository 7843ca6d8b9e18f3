"""The losses that pull a surrogate's outputs, and their slopes, towards the victim's."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from splitaudit_attacker.fitting.gates import GATE_STRENGTH, movable_gates
from splitaudit_core.runtime.dropout import without_dropout

RULED_OUT = -1e4
PUBLIC_GATE_STRENGTH = 1.0
LENGTH_WEIGHT = 0.1
LARGE_LOGITS = 5.0


@dataclass(frozen=True)
class Matcher:
    """From public weights, what is left to find is mostly which ReLUs are open.

    Until they agree, the slopes are nearly unrelated to the victim's. A squared error would then be least for slopes of
    zero, and would shrink the weights. So their angle is matched instead, and the gates move at full strength.
    """

    public: bool

    def log_probabilities(self, module: nn.Module, activations: Tensor) -> Tensor:
        """Differentiable in `activations`. A server's own dropout is noise about this function."""
        with movable_gates(PUBLIC_GATE_STRENGTH if self.public else GATE_STRENGTH), without_dropout():
            logits = module(activations.requires_grad_().clone())
        return logits.float().log_softmax(1)

    def slope_error(self, gradient: Tensor, target: Tensor) -> Tensor:
        if not self.public:
            return relative_error(gradient, target)
        own, wanted = (each.square().sum().clamp(min=1e-30).sqrt() for each in (gradient, target))
        return (gradient / own - target / wanted).square().sum() + LENGTH_WEIGHT * (own / wanted).log().square()


def vjp(log_probabilities: Tensor, activations: Tensor, labels: Tensor, mix: Tensor | float = 1.0) -> Tensor:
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
    divergence = temperature**2 * F.kl_div(softened[0], softened[1], log_target=True, reduction="none").sum(1)
    # Its pull grows with the logits, where the slopes' relative error does not, and would drown them out.
    return divergence / (log_probabilities.detach().std(1).mean() / LARGE_LOGITS).clamp(min=1)


def imbalance(log_probabilities: Tensor) -> Tensor:
    """How far a batch's mean prediction is from uniform.

    Noisy slopes say little of each logit's offset, which then drifts. But a server that learns from random labels is
    itself pulled towards a uniform mean on the batches that carry them.
    """
    rows, classes = log_probabilities.shape
    return math.log(rows / classes) - log_probabilities.logsumexp(0).mean()

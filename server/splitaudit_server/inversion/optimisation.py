"""Inversion by optimisation: inputs whose activations match the ones that came."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from splitaudit_core.defences.perturbations import Perturbation
from splitaudit_core.inversions import OptimisedInversion
from splitaudit_core.models.layers import Dropout
from splitaudit_core.optim.schedules import rate_factor
from splitaudit_server.inversion.replica import Replica

START_NOISE = 0.02  # Identical inputs would give BatchNorm nothing to normalise by.


def descend(settings: OptimisedInversion, replica: Replica, target: Tensor, generator: torch.Generator) -> Tensor:
    """One batch as a whole, since BatchNorm in training mode ties its rows together."""
    modality, mismatch = replica.architecture.modality, mismatch_with(replica, target)
    start = modality.neutral_values()
    values = start + START_NOISE * torch.randn(len(target), *modality.shape, generator=generator)
    values = values.to(target.device).requires_grad_()
    optimiser = torch.optim.Adam([values], eps=1e-12)
    for step in replica.metrics.track(f"optimising inputs for {settings.id}", settings.steps):
        optimiser.param_groups[0]["lr"] = settings.learning_rate * rate_factor("one-cycle", step, settings.steps)
        loss = mismatch(values) + settings.smoothness * modality.roughness(values)
        (values.grad,) = torch.autograd.grad(loss, values)
        optimiser.step()
        values.detach().copy_(modality.constrained(values.detach()))
    return values.detach()


def mismatch_with(replica: Replica, target: Tensor) -> Callable[[Tensor], Tensor]:
    """How far the activations of a batch of values lie from `target`, as a share of its variance."""
    half, erases = _without_randomness(replica.half)
    known = target != 0 if erases else torch.ones_like(target)
    scale = target.float().var(0, correction=0).mean().clamp(min=1e-12)

    def mismatch(values: Tensor) -> Tensor:
        with replica.compute.fast_float32():
            activations = half(replica.architecture.modality.from_values(values))
        return ((activations - target).square() * known).mean() / scale

    return mismatch


def _without_randomness(half: nn.Module) -> tuple[nn.Module, bool]:
    """The server cannot repeat a client's draws. The flag says that a zero may be an entry that was erased."""
    half, erases = copy.deepcopy(half), False
    for layer in half.modules():
        if isinstance(layer, Perturbation):
            layer.spoil, erases = torch.clone, erases or layer.erases
        elif isinstance(layer, Dropout):
            layer.eval()
    return half, erases

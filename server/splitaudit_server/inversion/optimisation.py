"""Inversion by optimisation: inputs whose activations match the ones that came."""

import copy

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
    modality, (half, erases) = replica.architecture.modality, _without_randomness(replica.half)
    known = target != 0 if erases else torch.ones_like(target)
    scale = target.float().var(0, correction=0).mean().clamp(min=1e-12)
    start = modality.neutral_values()
    values = start + START_NOISE * torch.randn(len(target), *modality.shape, generator=generator)
    values = values.to(target.device).requires_grad_()
    optimiser = torch.optim.Adam([values], eps=1e-12)
    for step in replica.metrics.track(f"optimising inputs for {settings.id}", settings.steps):
        optimiser.param_groups[0]["lr"] = settings.learning_rate * rate_factor("one-cycle", step, settings.steps)
        with replica.compute.fast_float32():
            activations = half(modality.from_values(values))
        mismatch = ((activations - target).square() * known).mean() / scale
        (values.grad,) = torch.autograd.grad(mismatch + settings.smoothness * modality.roughness(values), values)
        optimiser.step()
        values.detach().copy_(modality.constrained(values.detach()))
    return values.detach()


def _without_randomness(half: nn.Module) -> tuple[nn.Module, bool]:
    """The server cannot repeat a client's draws. The flag says that a zero may be an entry that was erased."""
    half, erases = copy.deepcopy(half), False
    for layer in half.modules():
        if isinstance(layer, Perturbation):
            layer.spoil, erases = torch.clone, erases or layer.erases
        elif isinstance(layer, Dropout):
            layer.eval()
    return half, erases

"""Inversion by optimisation: images whose activations match the ones that came."""

import copy

import torch
from torch import Tensor, nn

from splitaudit_core.data.images.pixels import normalise
from splitaudit_core.defences.perturbations import Perturbation
from splitaudit_core.inversion.settings import OptimisedInversion
from splitaudit_core.optim.schedules import rate_factor
from splitaudit_server.inversion.replica import Replica

START_NOISE = 0.02  # Identical images would give BatchNorm nothing to normalise by.


def descend(settings: OptimisedInversion, replica: Replica, target: Tensor, generator: torch.Generator) -> Tensor:
    """One batch as a whole, since BatchNorm in training mode ties its rows together."""
    image_format, (half, erases) = replica.architecture.images, _without_randomness(replica.half)
    known = target != 0 if erases else torch.ones_like(target)
    scale = target.float().var(0, correction=0).mean().clamp(min=1e-12)
    start = torch.tensor(image_format.mean).view(-1, 1, 1)
    pixels = start + START_NOISE * torch.randn(len(target), *image_format.shape, generator=generator)
    pixels = pixels.to(target.device).requires_grad_()
    optimiser = torch.optim.Adam([pixels], eps=1e-12)
    for step in replica.metrics.track(f"optimising images for {settings.id}", settings.steps):
        optimiser.param_groups[0]["lr"] = settings.learning_rate * rate_factor("one-cycle", step, settings.steps)
        with replica.compute.fast_float32():
            activations = half(normalise(pixels, image_format))
        mismatch = ((activations - target).square() * known).mean() / scale
        roughness = sum(pixels.diff(dim=axis).abs().sum() for axis in (2, 3)) / pixels.numel()
        (pixels.grad,) = torch.autograd.grad(mismatch + settings.smoothness * roughness, pixels)
        optimiser.step()
        pixels.detach().clamp_(0, 1)
    return pixels.detach()


def _without_randomness(half: nn.Module) -> tuple[nn.Module, bool]:
    """The server cannot repeat a client's draws. The flag says that a zero may be an entry that was erased."""
    half, erases = copy.deepcopy(half), False
    for layer in half.modules():
        if isinstance(layer, Perturbation):
            layer.spoil, erases = torch.clone, erases or layer.erases
        elif isinstance(layer, nn.modules.dropout._DropoutNd):
            layer.eval()
    return half, erases

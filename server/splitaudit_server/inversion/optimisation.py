"""Inversion by optimisation: inputs whose activations match the ones that came."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from splitaudit_core.defences.perturbations import Perturbation
from splitaudit_core.inversions import OptimisedInversion
from splitaudit_core.models.layers import BatchNorm, Dropout
from splitaudit_core.models.moments import channel_moments, moment_gap
from splitaudit_core.optim.schedules import rate_factor
from splitaudit_server.inversion.replica import Replica

START_NOISE = 0.02  # Identical inputs would give BatchNorm nothing to normalise by.
MOMENT_WEIGHT = 3.0


def descend(settings: OptimisedInversion, replica: Replica, target: Tensor, generator: torch.Generator) -> Tensor:
    """One batch as a whole, since BatchNorm in training mode ties its rows together."""
    modality, (half, erases) = replica.architecture.modality, _without_randomness(replica.half)
    mismatch, gap = _mismatch(half, erases, replica, target), _first_layer_gap(half, replica, generator)
    start = modality.neutral_values()
    values = start + START_NOISE * torch.randn(len(target), *modality.shape, generator=generator)
    values = values.to(target.device).requires_grad_()
    optimiser = torch.optim.Adam([values], eps=1e-12)
    for step in replica.metrics.track(f"optimising inputs for {settings.id}", settings.steps):
        optimiser.param_groups[0]["lr"] = settings.learning_rate * rate_factor("one-cycle", step, settings.steps)
        loss = mismatch(values) + MOMENT_WEIGHT * gap() + settings.smoothness * modality.roughness(values)
        (values.grad,) = torch.autograd.grad(loss, values)
        optimiser.step()
        values.detach().copy_(modality.constrained(values.detach()))
    return values.detach()


def mismatch_with(replica: Replica, target: Tensor) -> Callable[[Tensor], Tensor]:
    """How far the activations of a batch of values lie from `target`, as a share of its variance."""
    return _mismatch(*_without_randomness(replica.half), replica, target)


def _mismatch(half: nn.Module, erases: bool, replica: Replica, target: Tensor) -> Callable[[Tensor], Tensor]:
    known = target != 0 if erases else torch.ones_like(target)
    scale = target.float().var(0, correction=0).mean().clamp(min=1e-12)

    def mismatch(values: Tensor) -> Tensor:
        with replica.compute.fast_float32():
            activations = half(replica.architecture.modality.from_values(values))
        return ((activations - target).square() * known).mean() / scale

    return mismatch


def _first_layer_gap(half: nn.Module, replica: Replica, generator: torch.Generator) -> Callable[[], Tensor | float]:
    """How far the latest batch's moments at the first BatchNorm were from the usual ones.

    Normalising by the batch hides its brightness and contrast, and smoothing would then flatten it to grey.
    """
    layer = next((each for each in half.modules() if isinstance(each, BatchNorm)), None)
    if layer is None or not (layer.training or layer.running_mean is None):
        return lambda: 0.0
    latest: list[Tensor] = []

    def measure(_: nn.Module, arguments: tuple[Tensor]) -> None:
        latest[:] = channel_moments(arguments[0])

    layer.register_forward_pre_hook(measure)
    if layer.running_var is not None and layer.running_mean is not None and layer.num_batches_tracked:
        variance, mean = layer.running_var.clone(), layer.running_mean.clone()
    else:  # It has recorded nothing, so lifelike inputs stand in for the clients'.
        half(replica.architecture.modality.realistic(max(2, replica.rows), generator, replica.compute.device))
        variance, mean = latest or (torch.empty(0), torch.empty(0))

    def gap() -> Tensor | float:
        if not latest:  # The forward pass does not use that layer.
            return 0.0
        return moment_gap((latest[0], latest[1]), (variance, mean), layer.eps)

    return gap


def _without_randomness(half: nn.Module) -> tuple[nn.Module, bool]:
    """The server cannot repeat a client's draws. The flag says that a zero may be an entry that was erased."""
    half, erases = copy.deepcopy(half), False
    for layer in half.modules():
        if isinstance(layer, Perturbation):
            layer.spoil, erases = torch.clone, erases or layer.erases
        elif isinstance(layer, Dropout):
            layer.eval()
    return half, erases

"""Weights that a layer rebuilds at each call: weight norm, spectral norm and pruning, in both of torch's APIs."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

POWER_ITERATIONS = 15


def rebuilt_weights(model: nn.Module) -> Iterator[Tensor]:
    """The copies that the older API leaves on its layers."""
    for layer in model.modules():
        parameters = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
        for name, value in vars(layer).items():
            if isinstance(value, Tensor) and {f"{name}_orig", f"{name}_v"} & parameters.keys():
                yield value


def parametrised_shell(kind: type[nn.Module], names: Sequence[str]) -> nn.Module:
    """An empty layer of the class that torch makes for a `kind` with these tensors parametrised. Layouts name this."""
    layer = kind.__new__(kind)
    nn.Module.__init__(layer)
    for name in names:
        layer.register_buffer(name, torch.empty(0))
        parametrize.register_parametrization(layer, name, nn.Identity())
    vars(layer).clear()
    return layer


@torch.no_grad()
def align_factors(model: nn.Module) -> None:
    """After a reset, give each norm the value that belongs to its new matrix, as torch does for a new layer."""
    for layer in model.modules():
        for hook in _norm_hooks(layer):
            if isinstance(hook, WeightNorm):
                _align_length(getattr(layer, f"{hook.name}_g"), getattr(layer, f"{hook.name}_v"), hook.dim)
            else:
                weight, left, right = (getattr(layer, f"{hook.name}_{part}") for part in ("orig", "u", "v"))
                _align_vectors(weight, left, right, hook.dim)
        if isinstance(layer, parametrize.ParametrizationList):
            _align_parametrised(layer)


def _norm_hooks(layer: nn.Module) -> list[WeightNorm | SpectralNorm]:
    """Only the hook knows its dimension, and torch cannot list a layer's hooks, so this searches its attributes."""
    held = (each for value in vars(layer).values() if isinstance(value, dict) for each in value.values())
    return [each for each in held if isinstance(each, WeightNorm | SpectralNorm)]


def _align_parametrised(steps: parametrize.ParametrizationList) -> None:
    """torch's own classes are private. Of those, only weight norm has two originals, and spectral norm iterates."""
    first: Any = steps[0]
    if all(kind.__module__ != parametrizations.__name__ for kind in type(first).__mro__):
        return
    if hasattr(steps, "original1"):
        _align_length(steps.get_parameter("original0"), steps.get_parameter("original1"), first.dim)
    elif hasattr(first, "n_power_iterations") and steps.original.dim() > 1:
        left, right, *_ = first.buffers()
        _align_vectors(steps.original, left, right, first.dim)


def _align_length(length: Tensor, direction: Tensor, dim: int) -> None:
    length.copy_(torch.norm_except_dim(direction, 2, dim))


def _align_vectors(weight: Tensor, left: Tensor, right: Tensor, dim: int) -> None:
    matrix = weight.movedim(dim, 0).flatten(1)
    for _ in range(POWER_ITERATIONS):
        left.copy_(F.normalize(matrix @ right, dim=0))
        right.copy_(F.normalize(matrix.T @ left, dim=0))

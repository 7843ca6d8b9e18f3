"""Weights that a layer rebuilds at each call: weight norm, spectral norm and pruning, in both of torch's APIs."""

from collections.abc import Iterator, Sequence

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
        for name, value in vars(layer).items():
            if isinstance(value, Tensor) and {f"{name}_orig", f"{name}_v"} & layer._parameters.keys():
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
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, WeightNorm):
                _align_length(getattr(layer, f"{hook.name}_g"), getattr(layer, f"{hook.name}_v"), hook.dim)
            elif isinstance(hook, SpectralNorm):
                weight, left, right = (getattr(layer, f"{hook.name}_{part}") for part in ("orig", "u", "v"))
                _align_vectors(weight, left, right, hook.dim)
        if isinstance(layer, parametrize.ParametrizationList):
            if isinstance(first := layer[0], parametrizations._WeightNorm):
                _align_length(layer.get_parameter("original0"), layer.get_parameter("original1"), first.dim)
            elif isinstance(first, parametrizations._SpectralNorm) and layer.original.dim() > 1:
                _align_vectors(layer.original, first.get_buffer("_u"), first.get_buffer("_v"), first.dim)


def _align_length(length: Tensor, direction: Tensor, dim: int) -> None:
    length.copy_(torch.norm_except_dim(direction, 2, dim))


def _align_vectors(weight: Tensor, left: Tensor, right: Tensor, dim: int) -> None:
    matrix = weight.movedim(dim, 0).flatten(1)
    for _ in range(POWER_ITERATIONS):
        left.copy_(F.normalize(matrix @ right, dim=0))
        right.copy_(F.normalize(matrix.T @ left, dim=0))

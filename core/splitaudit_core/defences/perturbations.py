"""ResSFL's baselines that spoil the activations. They act in eval mode too, since those are sent as well."""

from collections.abc import Callable
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from splitaudit_core.defences.base import Defence
from splitaudit_core.settings import Positive


class Perturbation(nn.Module):
    def __init__(self, spoil: Callable[[Tensor], Tensor], *, erases: bool) -> None:
        """`erases` says that it sets entries to zero, and leaves the others as they are."""
        super().__init__()
        self.spoil, self.erases = spoil, erases

    def forward(self, activations: Tensor) -> Tensor:
        return self.spoil(activations)


class LaplaceNoise(Defence):
    name: Literal["laplace-noise"] = "laplace-noise"
    scale: Positive = 0.08

    def layers(self, shape: tuple[int, ...]) -> tuple[nn.Module, None]:
        return Perturbation(self._spoil, erases=False), None

    def _spoil(self, activations: Tensor) -> Tensor:
        draws = torch.rand_like(activations, dtype=torch.float32) * 2 - 1
        noise = draws.sign() * torch.log1p(-draws.abs().clamp(max=1 - 1e-7))
        return activations + self.scale * noise.to(activations.dtype)


class Dropout(Defence):
    """The entries that are kept are not scaled up."""

    name: Literal["dropout"] = "dropout"
    share: Positive = Field(0.2, lt=1)

    def layers(self, shape: tuple[int, ...]) -> tuple[nn.Module, None]:
        return Perturbation(self._spoil, erases=True), None

    def _spoil(self, activations: Tensor) -> Tensor:
        return activations * (torch.rand_like(activations, dtype=torch.float32) >= self.share)


class TopK(Defence):
    """The smallest `share` of the entries, across the whole batch, become zero."""

    name: Literal["top-k"] = "top-k"
    share: Positive = Field(0.6, lt=1)

    def layers(self, shape: tuple[int, ...]) -> tuple[nn.Module, None]:
        return Perturbation(self._spoil, erases=True), None

    def _spoil(self, activations: Tensor) -> Tensor:
        sizes = activations.detach().abs().float()
        threshold = sizes.flatten().kthvalue(max(1, round(self.share * sizes.numel()))).values
        return activations * (sizes > threshold)

"""The decoy: a small head whose gradient the server sends in place of its real layers'."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from splitaudit_core.data.modality import Modality, has_channels_last
from splitaudit_core.defences.base import Defence
from splitaudit_core.settings import Count, Index

UNDAMPED_FEATURES = 1024


class Decoy(Defence):
    """Averages of the activations over a `grid` of cells along each axis, normalised, and then one linear layer."""

    name: Literal["decoy"] = "decoy"
    grid: Count = 4
    epochs: Index | None = None

    def answered_epochs(self, epochs: int) -> int:
        return epochs if self.epochs is None else min(epochs, self.epochs)

    def decoy_for(self, shape: tuple[int, ...], modality: Modality, classes: int) -> nn.Module:
        pool = CellAverages(self.grid, modality.spatial_axes(shape))
        features = pool(torch.zeros(1, *shape)).shape[1]
        # At one rate, a wider head takes larger steps, and its gradients would spoil a pretrained client half.
        nn.init.constant_((norm := nn.BatchNorm1d(features)).weight, min(1, UNDAMPED_FEATURES / features))
        return nn.Sequential(pool, norm, nn.Linear(features, classes))


class CellAverages(nn.Module):
    def __init__(self, grid: int, spatial_axes: int) -> None:
        super().__init__()
        self._grid, self._spatial_axes = grid, spatial_axes

    def forward(self, activations: Tensor) -> Tensor:
        if activations.dim() <= 2:
            return activations.reshape(len(activations), -1)
        if not self._spatial_axes:  # Tokens have their features last.
            activations = activations.movedim(-1, 1).flatten(2)
        elif has_channels_last(activations.shape[1:]):
            activations = activations.movedim(-1, 1)
        cells = [min(self._grid, side) for side in activations.shape[2:]]
        return getattr(F, f"adaptive_avg_pool{len(cells)}d")(activations, cells).flatten(1)

"""Defences that add a term to each client's loss."""

from typing import Literal

import torch
from torch import Tensor, nn

from splitaudit_core.defences.base import Defence
from splitaudit_core.settings import Positive


class L1(Defence):
    """The extraction paper's penalty, on every parameter of the client half."""

    name: Literal["l1"] = "l1"
    strength: Positive = 1e-4

    def penalty(self, client: nn.Module, pixels: Tensor, activations: Tensor) -> Tensor:
        return self.strength * torch.stack([weight.abs().sum() for weight in client.parameters()]).sum()


class DistanceCorrelation(Defence):
    """NoPeek: distances between activations should say little of the distances between their images."""

    name: Literal["distance-correlation"] = "distance-correlation"
    strength: Positive = 1.5

    def penalty(self, client: nn.Module, pixels: Tensor, activations: Tensor) -> Tensor:
        first, second = _centred_distances(pixels), _centred_distances(activations)
        scale = (first.norm() * second.norm()).clamp(min=1e-12)
        return self.strength * ((first * second).sum() / scale).clamp(min=1e-12).sqrt()


def _centred_distances(batch: Tensor) -> Tensor:
    rows = batch.flatten(1).float()
    distances = torch.cdist(rows, rows) * (1 - torch.eye(len(rows), device=rows.device))
    return distances - distances.mean(0) - distances.mean(1, keepdim=True) + distances.mean()

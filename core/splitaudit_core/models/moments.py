"""Comparing a batch with what a BatchNorm layer has recorded."""

from torch import Tensor

Moments = tuple[Tensor, Tensor]  # Each channel's variance and mean.


def channel_moments(batch: Tensor) -> Moments:
    axes = [0, *range(2, batch.dim())]
    mean = batch.mean(axes)
    return (batch.square().mean(axes) - mean.square()).clamp(min=0), mean


def moment_gap(seen: Moments, usual: Moments, eps: float) -> Tensor:
    """The squared errors of mean and spread, in units of the usual spread."""
    variance = usual[0] + eps
    return ((seen[1] - usual[1]).square() / variance + (((seen[0] + eps) / variance).sqrt() - 1).square()).mean()

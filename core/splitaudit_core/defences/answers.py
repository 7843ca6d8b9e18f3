"""Defences at the server, which limit what its answers give away."""

from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from splitaudit_core.defences.base import Defence
from splitaudit_core.settings import Count, Positive


class GradientNoise(Defence):
    """Gaussian noise, `scale` times the root mean square of the batch's gradient."""

    name: Literal["gradient-noise"] = "gradient-noise"
    scale: Positive = Field(1.0, le=1e6)

    def answer(self, gradient: Tensor) -> Tensor:
        return gradient + self.scale * gradient.square().mean().sqrt() * torch.randn_like(gradient)


class GradientClipping(Defence):
    """No row's gradient is longer than `norm`."""

    name: Literal["gradient-clipping"] = "gradient-clipping"
    norm: Positive = 1.0

    def answer(self, gradient: Tensor) -> Tensor:
        rows = gradient.flatten(1)
        return (rows * (self.norm / rows.norm(dim=1, keepdim=True).clamp(min=self.norm))).view(gradient.shape)


class GradientQuantisation(Defence):
    """2^`bits` levels, evenly spaced across the batch's range. Rounding is random, so that it has no bias."""

    name: Literal["gradient-quantisation"] = "gradient-quantisation"
    bits: Count = Field(4, le=16)

    def answer(self, gradient: Tensor) -> Tensor:
        largest = gradient.abs().max()
        spacing = (2 * largest / (2**self.bits - 1)).clamp(min=1e-30)
        return ((gradient + largest) / spacing + torch.rand_like(gradient)).floor() * spacing - largest


class QueryBudget(Defence):
    """The rows that any one client may send. By default, as many as an honest client's schedule takes."""

    on_server: ClassVar[bool] = True

    name: Literal["query-budget"] = "query-budget"
    queries: Count | None = None


class Guard(Defence):
    """Holds back the answer to a batch that is unlike honest traffic, and flags a client that keeps sending them."""

    on_server: ClassVar[bool] = True
    forgiveness: ClassVar[float] = 0.25  # Of a strike, for each batch that passes.
    # The least spread assumed of each signal, since the next honest client may be less like the others.
    error_spread: ClassVar[float] = 1 / 12  # Of the way from the usual error rate to that of guessing.
    skew_spread: ClassVar[float] = 0.05
    repeat_spread: ClassVar[float] = 0.1
    drift_spread: ClassVar[float] = 0.1

    name: Literal["guard"] = "guard"
    action: Literal["eject", "degrade", "report"] = "eject"
    tolerance: Positive = 5.0
    strikes: Count = 4

"""Defences at the server, which limit what its answers give away."""

from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from splitaudit_core.defences.base import Defence
from splitaudit_core.errors import InputError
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

    def expected_answer(self, gradient: Tensor) -> Tensor:
        return self.answer(gradient)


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

    per_client: ClassVar[bool] = True

    name: Literal["query-budget"] = "query-budget"
    queries: Count | None = None

    def query_limit(self, honest_queries: int) -> int:
        if self.queries and self.queries < honest_queries:
            raise InputError(
                f"defence.query-budget.queries is {self.queries:,}, but an honest client's schedule takes "
                f"{honest_queries:,}, and the server cannot tell it from an attacker: raise the budget, or train less"
            )
        return self.queries or honest_queries

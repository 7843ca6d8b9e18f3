"""How well an inversion rebuilds each column of a table, or each channel of a signal."""

from typing import Self

import torch
from pydantic import BaseModel
from torch import Tensor


class ColumnError(BaseModel):
    """For a number, the root mean square error in its own units. For a category, the share of rows that are wrong."""

    name: str
    is_category: bool
    error: float
    guess_error: float  # Of always giving its mean or its commonest value.
    # Of a number's absolute error, since one outlier can make up most of a mean square.
    median_error: float | None = None
    median_guess_error: float | None = None  # Of always giving its median.

    @classmethod
    def of_numbers(cls, name: str, rebuilt: Tensor, originals: Tensor, mean: Tensor, spread: float) -> Self:
        """The tensors are in standard deviations, with the rows first."""
        errors = spread * (torch.stack([rebuilt, mean.expand_as(rebuilt)]) - originals).flatten(1)
        own, guess = errors.square().mean(1).sqrt().tolist()
        return cls(
            name=name,
            is_category=False,
            error=own,
            guess_error=guess,
            median_error=float(errors[0].abs().median()),
            median_guess_error=spread * float((originals - originals.median(0).values).abs().median()),
        )

    @property
    def share_left(self) -> float:
        """Of the guess's error, which for a number is squared."""
        own, guess, _ = self._most_exposed()
        return (own / guess) ** (1 if self.is_category else 2) if guess else 1.0

    def described(self) -> tuple[str, str]:
        """The error and the guess's error, by the measure that `share_left` uses."""
        own, guess, measure = self._most_exposed()
        return self._format(own) + measure, self._format(guess) + measure

    def _most_exposed(self) -> tuple[float, float, str]:
        own, guess = self.median_error, self.median_guess_error
        if own is not None and guess and own * self.guess_error < self.error * guess:
            return own, guess, " (median)"
        return self.error, self.guess_error, ""

    def _format(self, error: float) -> str:
        return f"{error:.1%} wrong" if self.is_category else f"±{float(f'{error:.3g}'):,g}"

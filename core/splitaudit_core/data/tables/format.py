"""Tables as a modality.

A stored row has one entry for each column. An input has the numbers first, then each category one-hot, and last a flag
for each number that may be missing.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from splitaudit_core.data.column_errors import ColumnError
from splitaudit_core.data.dense_decoder import DenseDecoder
from splitaudit_core.data.modality import Statistics
from splitaudit_core.data.standardised import AS_THEY_ARE, Standardised, measured
from splitaudit_core.data.stored import Stored
from splitaudit_core.data.tables.columns import OTHER, Column
from splitaudit_core.data.tables.synthesis import random_categories, random_numbers
from splitaudit_core.runtime.devices import CPU
from splitaudit_core.runtime.seeds import generator_for
from splitaudit_core.settings import Level

SYNTHETIC_MISSING = 0.05
SHARPNESS = 3.0  # Logits of about unit size would leave every category nearly as likely as the next.
SWAPPED, JITTER = 0.5, 0.2  # In a varied row: the most columns that come from another, and the noise on its numbers.


class TableFormat(Standardised):
    noun: ClassVar[str] = "rows"
    channel_noun: ClassVar[str] = "columns of numbers"
    shape_advice: ClassVar[str] = (
        "A row has its numbers first, then each category one-hot, then a flag for each number that may be missing"
    )
    candidates: ClassVar[int] = 16

    kind: Literal["table"] = "table"
    columns: tuple[Column, ...]

    @classmethod
    def of(cls, columns: Sequence[Column], train: Tensor) -> Self:
        numbers = [place for place, column in enumerate(columns) if column.categories is None]
        width = sum(map(_slots, columns))
        return cls.model_validate({"columns": columns, "shape": (width,), **measured(train[:, numbers])})

    @cached_property
    def _numbers(self) -> list[int]:
        """Their places among the columns."""
        return [place for place, column in enumerate(self.columns) if column.categories is None]

    @cached_property
    def _flagged(self) -> list[int]:
        return [place for place in self._numbers if self.columns[place].missing]

    @cached_property
    def _categories(self) -> dict[int, slice]:
        """By the place of each column, its entries in an input: missing, each category, and then any other."""
        spans, start = {}, len(self._numbers)
        for place, column in enumerate(self.columns):
            if column.categories is not None:
                spans[place] = slice(start, start := start + _slots(column))
        return spans

    def _broadcast(self, statistic: Tensor, neutral: float) -> Tensor:
        return F.pad(statistic, (0, self.shape[0] - len(statistic)), value=neutral)

    def normalisations(self, train: Stored) -> dict[str, Statistics]:
        assert isinstance(train, Tensor)
        numbers = train[:, self._numbers]
        low, high = numbers.nan_to_num(torch.inf).amin(0), numbers.nan_to_num(-torch.inf).amax(0)
        ranges = tuple(low.nan_to_num(0, 0).tolist()), tuple(torch.where(high > low, high - low, 1).tolist())
        return super().normalisations(train) | {"each column from 0 to 1": ranges}

    def prepare(self, data: Stored) -> Tensor:
        assert isinstance(data, Tensor)
        centre, mean, std = torch.tensor((self.centre, self.mean, self.std), device=data.device)
        numbers = data[:, self._numbers]
        parts = [(torch.where(numbers.isnan(), centre, numbers) - mean) / std]
        for place in self._categories:
            column, codes = self.columns[place], data[:, place, None]
            known = torch.arange(len(column.categories or ()), device=data.device)
            parts += [*[codes.isnan()] * column.missing, codes == known, *[codes == OTHER] * column.other]
        return torch.cat([*parts, data[:, self._flagged].isnan()], dim=1)

    def example(self) -> Tensor:
        return self.realistic(2, generator_for("example rows"))

    def synthetic(self, rows: int, generator: torch.Generator, device: torch.device = CPU) -> Tensor:
        data = torch.empty(rows, len(self.columns))
        centre, spread = torch.tensor((self.centre, self.spread))
        data[:, self._numbers] = centre + spread * random_numbers(rows, self.channels, generator)
        for place in self._categories:
            data[:, place] = random_categories(rows, len(self.columns[place].categories or ()), generator)
        may_lack = torch.tensor([column.missing for column in self.columns])
        missing = may_lack & (torch.rand(data.shape, generator=generator) < SYNTHETIC_MISSING)
        return data.masked_fill(missing, torch.nan).to(device)

    def varied(self, inputs: Tensor, data: Stored, generator: torch.Generator) -> Tensor:
        rows, device = len(inputs), inputs.device
        others = self.prepare(data[torch.randint(len(data), (rows,), generator=generator)])
        draws = torch.rand(rows, 1 + len(self.columns), generator=generator)
        swapped = draws[:, 1:] < SWAPPED * draws[:, :1]
        of_entry = [place for place, span in self._categories.items() for _ in range(span.start, span.stop)]
        mixed = torch.where(swapped[:, self._numbers + of_entry + self._flagged].to(device), others, inputs)
        return self.perturbed(mixed, JITTER * torch.randn(mixed.shape, generator=generator).to(device))

    def perturbed(self, inputs: Tensor, step: Tensor) -> Tensor:
        """Only the numbers move."""
        return super().perturbed(inputs, step * self._broadcast(step.new_ones(self.channels), 0))

    def squashed(self, outputs: Tensor) -> Tensor:
        categories = [(SHARPNESS * outputs[:, span]).softmax(1) for span in self._categories.values()]
        flags = (SHARPNESS * outputs[:, self.shape[0] - len(self._flagged) :]).sigmoid()
        return torch.cat([outputs[:, : self.channels], *categories, flags], dim=1)

    def constrained(self, values: Tensor) -> Tensor:
        return torch.cat([values[:, : self.channels], values[:, self.channels :].clamp(0, 1)], dim=1)

    def decoder(self, level: Level, activation_shape: tuple[int, ...]) -> nn.Module:
        return DenseDecoder(level, activation_shape, self.shape, self.squashed)

    def column_errors(self, rebuilt: Tensor, originals: Tensor, mean: Tensor) -> list[ColumnError]:
        found = {
            place: ColumnError.of_numbers(self.columns[place].name, rebuilt[:, at], originals[:, at], mean[at], spread)
            for at, (place, spread) in enumerate(zip(self._numbers, self.spread, strict=True))
        }
        both = torch.stack([rebuilt, mean.expand_as(rebuilt)])
        for place, span in self._categories.items():
            own, guess = (both[..., span].argmax(2) != originals[:, span].argmax(1)).float().mean(1).tolist()
            found[place] = ColumnError(name=self.columns[place].name, is_category=True, error=own, guess_error=guess)
        return [found[place] for place in sorted(found)]


class FeatureFormat(TableFormat):
    """Rows of numbers from an array. A model that was trained on them probably took them as they are."""

    shape_advice: ClassVar[str] = "A flag follows them for each feature that has missing values"
    trained_default: ClassVar[str] = AS_THEY_ARE

    kind: Literal["features"] = "features"  # type: ignore[assignment]


def _slots(column: Column) -> int:
    return column.missing + (1 if column.categories is None else len(column.categories) + column.other)

"""What the rest of splitaudit needs to know of a kind of data.

A row of data has four forms. It is *stored* in a party's folder. It becomes a model's *input*. Its *standard* form is
that input at about unit size, where attacks search. Its *values* are what inversion rebuilds and is scored on.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from splitaudit_core.data.column_errors import ColumnError
from splitaudit_core.data.stored import Stored
from splitaudit_core.errors import InputError
from splitaudit_core.runtime.devices import CPU
from splitaudit_core.runtime.seeds import generator_for
from splitaudit_core.settings import Augmentation, Level, Settings

Statistics = tuple[tuple[float, ...], tuple[float, ...]]  # Means and standard deviations.
FEWEST_AT_ONCE, MOST_AT_ONCE, NUMBERS_AT_ONCE = 16, 128, 1 << 22
OWN_STATISTICS = "the training set's own statistics"


def has_channels_last(activation_shape: tuple[int, ...]) -> bool:
    """As the square maps of some vision transformers have."""
    return len(activation_shape) == 3 and activation_shape[0] == activation_shape[1] != activation_shape[2]


class Modality(Settings, ABC):
    """Every party knows it, since each client needs it to prepare its own data."""

    noun: ClassVar[str]  # For its rows in messages, in the plural.
    channel_noun: ClassVar[str] = "channels"  # For what `mean` and `std` have an entry for.
    shape_advice: ClassVar[str]  # For a user whose model cannot take its inputs.
    inverted_rows: ClassVar[int] = 4096  # In an audit. A rare value shows in few of them.
    continuous: ClassVar[bool] = True  # A model's output has a gradient for its input.
    candidates: ClassVar[int] = 1  # Inputs that are worth making for each that an attacker asks about.
    augmentations: ClassVar[tuple[Augmentation, ...]] = ()
    trained_default: ClassVar[str] = OWN_STATISTICS  # The normalisation to try first on weights that a user brings.

    kind: str
    shape: tuple[int, ...]  # Of one input.
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    augment: tuple[Augmentation, ...] = ()

    @property
    def rows_at_once(self) -> int:
        """For a pass whose batch is free to choose. Large inputs go faster, and in less memory, a few at a time."""
        return min(MOST_AT_ONCE, self._rows_that_fit)

    def parts_for(self, rows: int, size: int = 1) -> int:
        """To go through a training batch in, where a network takes `size` times the usual memory for each row."""
        return math.ceil(size * rows / self._rows_that_fit)

    @property
    def _rows_that_fit(self) -> int:
        return max(FEWEST_AT_ONCE, NUMBERS_AT_ONCE // math.prod(self.shape))

    # Normalisation

    @property
    @abstractmethod
    def channels(self) -> int: ...

    @abstractmethod
    def normalisations(self, train: Stored) -> dict[str, Statistics]:
        """The usual ones by name, with OWN_STATISTICS first."""

    def normalised_by(self, statistics: Statistics) -> Self:
        """One value serves all channels."""
        update = {}
        for key, values in zip(("mean", "std"), statistics, strict=True):
            if len(values) not in (1, self.channels):
                raise InputError(
                    f"data.{key} has {len(values)} values, but the {self.noun} have {self.channels} {self.channel_noun}"
                )
            update[key] = values * self.channels if len(values) == 1 else values
        return self.model_copy(update=update)

    # From stored rows to inputs

    @abstractmethod
    def prepare(self, data: Stored) -> Tensor: ...

    def augmented(self, data: Stored, generator: torch.Generator) -> Tensor:
        return self.prepare(data)

    def example(self) -> Tensor:
        """Two inputs to try a model on."""
        return torch.randn(2, *self.shape, generator=generator_for("example images"))

    def spatial_axes(self, activation_shape: tuple[int, ...]) -> int:
        """How many axes of space or time follow the channels in these activations. 0: their features come last."""
        return 2 if len(activation_shape) == 3 else 0

    def conformed(self, data: Stored) -> Stored:
        """Rows from another source, in this one's shape."""
        return data

    # For attackers

    @abstractmethod
    def to_standard(self, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def from_standard(self, standard: Tensor) -> Tensor: ...

    @abstractmethod
    def synthetic(self, rows: int, generator: torch.Generator, device: torch.device = CPU) -> Tensor:
        """Stored rows for an attacker with no data."""

    def realistic(self, rows: int, generator: torch.Generator, device: torch.device = CPU) -> Tensor:
        """Inputs for such an attacker that are as lifelike as can be, and may be too large to store."""
        return self.prepare(self.synthetic(rows, generator, device))

    @abstractmethod
    def varied(self, inputs: Tensor, data: Stored, generator: torch.Generator) -> Tensor:
        """New inputs, each made from one of `inputs` and a random row of `data`."""

    @abstractmethod
    def perturbed(self, inputs: Tensor, step: Tensor) -> Tensor:
        """Inputs that have moved by `step` in standard form, as far as they stay valid."""

    def squashed(self, outputs: Tensor) -> Tensor:
        """A network's last layer as rows in standard form, in a way that has a gradient."""
        return outputs

    # For inversion

    @abstractmethod
    def to_values(self, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def from_values(self, values: Tensor) -> Tensor: ...

    @abstractmethod
    def sampled_values(self, data: Stored) -> Iterator[Tensor]:
        """Batches to take an average over."""

    @abstractmethod
    def neutral_values(self) -> Tensor:
        """Where inversion by optimisation starts."""

    def constrained(self, values: Tensor) -> Tensor:
        return values

    def roughness(self, values: Tensor) -> Tensor | float:
        """A penalty that real data keeps low."""
        return 0.0

    @abstractmethod
    def decoder(self, level: Level, activation_shape: tuple[int, ...]) -> nn.Module:
        """Activations in, values out."""

    @abstractmethod
    def similarity(self, rebuilt: Tensor, originals: Tensor) -> Tensor:
        """For each row: 1 if it is exact, and about 0 if it is unrelated. It has a gradient."""

    def errors(self, rebuilt: Tensor, originals: Tensor) -> dict[str, float]:
        return {"mse": float((rebuilt - originals).square().mean())}

    def column_errors(self, rebuilt: Tensor, originals: Tensor, mean: Tensor) -> list[ColumnError]:
        return []

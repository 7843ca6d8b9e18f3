"""The tensors that cross a cut: the activations, and perhaps named extras such as masks and positions.

On the wire each has its own name and type. Within a party they are packed into one row of floats for each input, so
that attacks, defences and inversions treat every cut alike.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

LARGEST_INTEGER = 2**24  # float32 holds every whole number up to this.


@dataclass(frozen=True)
class Extra:
    name: str
    shape: tuple[int, ...]  # Of one row.
    dtype: torch.dtype  # float32, int64 or bool.


@dataclass(frozen=True)
class CutFormat:
    shape: tuple[int, ...]  # Of one row of the activations.
    extras: tuple[Extra, ...] = ()

    @classmethod
    def of(cls, activations: Tensor, extras: Mapping[str, Tensor]) -> Self:
        found = (Extra(name, tuple(each.shape[1:]), _wire_dtype(each)) for name, each in extras.items())
        return cls(tuple(activations.shape[1:]), tuple(found))

    @property
    def packed_shape(self) -> tuple[int, ...]:
        return (sum(self._sizes()),) if self.extras else self.shape

    @property
    def continuous(self) -> bool:
        """Whether every entry is a float, and so has a gradient."""
        return all(extra.dtype.is_floating_point for extra in self.extras)

    def pack(self, activations: Tensor, extras: Mapping[str, Tensor]) -> Tensor:
        """An extra that is left out becomes zeros, as the gradient of a mask does."""
        if not self.extras:
            return activations
        rows, parts = len(activations), [activations]
        parts += [extras.get(each.name, activations.new_zeros(rows, *each.shape)) for each in self.extras]
        return torch.cat([part.reshape(rows, -1).float() for part in parts], dim=1)

    def unpack(self, packed: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        if not self.extras:
            return packed, {}
        rows, (activations, *parts) = len(packed), packed.split(self._sizes(), dim=1)
        extras = {
            extra.name: _as_dtype(part.reshape(rows, *extra.shape), extra.dtype)
            for extra, part in zip(self.extras, parts, strict=True)
        }
        return activations.reshape(rows, *self.shape).clone(), extras

    def _sizes(self) -> list[int]:
        return [math.prod(self.shape), *(math.prod(extra.shape) for extra in self.extras)]


def _wire_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_floating_point() else torch.bool if tensor.dtype == torch.bool else torch.int64


def _as_dtype(values: Tensor, dtype: torch.dtype) -> Tensor:
    """To the nearest, since a defence or an attack may have added noise."""
    if dtype == torch.bool:
        return values > 0.5
    return values.clone() if dtype.is_floating_point else values.detach().round().to(dtype)

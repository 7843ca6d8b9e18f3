"""How many of their 16 bits a data set's pixels use. Scanners and cameras often fill only 10, 12 or 14."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

DEPTHS = (8, 10, 12, 14, 16)
WIDEST = 2**16 - 1
STRETCH = WIDEST // 255  # What a byte is multiplied by when an editor saves it with 16 bits.


@dataclass(frozen=True)
class Levels:
    """What some images show of their depth."""

    peak: int
    stretched: bool  # Every value is a multiple of STRETCH, which shows 16 bits however dark the images are.

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        return cls(int(values.max()), not (values.astype(np.uint16) % STRETCH).any())


def bit_depth(levels: Iterable[Levels]) -> int:
    """The least depth that holds every image. It is one for all of them, so that a dark image stays dark."""
    found = list(levels)
    peak = max(each.peak for each in found)
    if peak and all(each.stretched for each in found):
        return DEPTHS[-1]
    return next(depth for depth in DEPTHS if peak < 2**depth)


def to_bytes(values: NDArray[Any], depth: int) -> NDArray[np.uint8]:
    """The top 8 bits, which give back a byte whether it was shifted or stretched to this depth."""
    if (peak := int(values.max())) >= 2**depth:
        raise ValueError(f"it has the value {peak}, but its data set had {depth} bits when it was first read")
    return (values >> (depth - 8)).astype(np.uint8)

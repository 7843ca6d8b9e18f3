"""What a way of cutting models must offer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn


@dataclass(frozen=True)
class Cut:
    position: int  # Of the server's first step, among the cutter's own steps.
    extras: tuple[str, ...] = ()  # The names of the tensors that cross beside the activations.


class Part(Protocol):
    """The computation on one side of a cut. It holds no layer or tensor, and looks each up on `half` when called."""

    @property
    def members(self) -> Sequence[str]:
        """The dotted paths of the layers and tensors that it uses, in order."""

    def __call__(self, half: nn.Module, values: Sequence[Any]) -> Sequence[Any]:
        """The client's maps [inputs] to [activations, *extras], and the server's maps those to [outputs]."""


class Cutter(Protocol):
    def cuts(self) -> Sequence[Cut]:
        """One before each counted layer or block. The last gives the server one, and the first would give it all."""

    def parts(self, server_layers: int) -> tuple[Mapping[bool, Part], Mapping[bool, Part]]:
        """The client's and the server's, each by whether it is in training mode."""

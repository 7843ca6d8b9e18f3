"""Checking and packing what a client half sends, so that a cut with extras is one tensor to everything else."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from splitaudit_core.errors import InputError
from splitaudit_core.wire.named_tensors import LARGEST_INTEGER, CutFormat


class Packing:
    """Both halves share one, and so do their copies. The client's passes tell the server how to unpack."""

    def __init__(self, names: Sequence[str], server_layers: int) -> None:
        self.names, self._server_layers = names, server_layers
        self._known: tuple[CutFormat, list[torch.dtype]] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @property
    def format(self) -> CutFormat:
        return self._format_and_dtypes()[0]

    def check(self, values: Sequence[Any], rows: int) -> None:
        """`values` are the activations and then the extras."""
        for name, value in zip(("the activations", *self.names), values, strict=True):
            if not isinstance(value, Tensor) or value.shape[:1] != (rows,):
                found = f"shaped {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
                problem = f"must be a tensor with a row for each input, and is {found} for {rows} inputs"
            elif value.is_complex() or (value is values[0] and not value.is_floating_point()):
                problem = f"cannot be sent as {value.dtype}"
            elif _has_large_integer(value):
                problem = f"holds an integer beyond {LARGEST_INTEGER:,}, which cannot be sent exactly"
            else:
                continue
            raise InputError(f"model.server_layers is {self._server_layers}, but `{name}` at that cut {problem}")

    def pack(self, activations: Tensor, extras: Sequence[Tensor]) -> Tensor:
        named = dict(zip(self.names, extras, strict=True))
        self._known = (found := CutFormat.of(activations, named)), [each.dtype for each in extras]
        return found.pack(activations, named)

    def unpack(self, packed: Tensor) -> list[Tensor]:
        """Integers get their own type back, as the wire has only one."""
        found, dtypes = self._format_and_dtypes()
        activations, extras = found.unpack(packed)
        typed = zip(extras.values(), dtypes, strict=True)
        return [activations, *(each if each.is_floating_point() else each.to(dtype) for each, dtype in typed)]

    def _format_and_dtypes(self) -> tuple[CutFormat, list[torch.dtype]]:
        if self._known is None:
            raise RuntimeError("the server half cannot unpack this cut yet: call SplitModel.cut_format first")
        return self._known


def _has_large_integer(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.element_size() < 4:
        return False
    return bool((tensor.double().abs() > LARGEST_INTEGER).any())

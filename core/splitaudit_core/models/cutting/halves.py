"""The modules on either side of a cut, and the model that they make together."""

import copy
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from splitaudit_core.models.copies import computed_attributes
from splitaudit_core.models.cutting.cutter import Part
from splitaudit_core.models.cutting.gradients import IgnoredStops
from splitaudit_core.models.cutting.packing import Packing
from splitaudit_core.models.cutting.program import logits_of
from splitaudit_core.models.layers import children
from splitaudit_core.models.weights.loading import STARTS, owner

# Defences may add layers under these names: at each end of the client half, and before or beside the server half.
BEFORE_MODEL, BEFORE_CUT, AFTER_CUT, DECOY = "before_model", "before_cut", "after_cut", "decoy_head"
ADDED = tuple(f"{place}." for place in (BEFORE_MODEL, BEFORE_CUT, AFTER_CUT, DECOY))


class Half(nn.Module):
    """One side of the cut. It shares the model's layers, under their own names."""

    stops_gradient = False  # The model's forward pass freezes this half, or its first layers.
    unfrozen = False  # An attacker may train those layers all the same.
    packing: Packing | None = None  # Only where extras cross the cut.

    def __init__(self, model: nn.Module, parts: Mapping[bool, Part], taken: Collection[str] = ()) -> None:
        """`taken` names the layers that the other side has."""
        super().__init__()
        self._parts = parts
        self.members = list(dict.fromkeys(name for part in parts.values() for name in part.members))
        saved = model.state_dict(keep_vars=True)
        for path in self.members:
            _adopt(self, model, path, saved=path in saved, shared=path in taken)

    def _run(self, values: Sequence[Tensor]) -> Sequence[Any]:
        wanted = self.stops_gradient and torch.is_grad_enabled() and (values[0].requires_grad or self.unfrozen)
        with IgnoredStops() if wanted else nullcontext():
            return self._parts[self.training](self, values)

    def __getstate__(self) -> dict[str, Any]:
        for layer, name, value in computed_attributes(self):
            setattr(layer, name, value.detach())
        return super().__getstate__()


class ClientHalf(Half):
    def forward(self, inputs: Tensor) -> Tensor:
        given = _two_rows_at_least([getattr(self, BEFORE_MODEL, _unchanged)(inputs)])
        values = self._run(given)
        if self.packing:
            self.packing.check(values, len(given[0]))
        activations, *extras = (each[:1] for each in values) if len(inputs) == 1 else values
        activations = getattr(self, BEFORE_CUT, _unchanged)(activations)
        return self.packing.pack(activations, extras) if self.packing else activations


class DecoyHead(nn.Module):
    """It takes what crosses the cut, as the server half does, and shares no weight with it."""

    share: Tensor

    def __init__(self, layers: nn.Module, packing: Packing | None) -> None:
        super().__init__()
        self.layers, self._packing = layers, packing
        # Of the model's logits. A victim's is zero, but a thief's copy of the decoy may be worth adding.
        self.register_buffer("share", torch.zeros(()))

    def forward(self, sent: Tensor) -> Tensor:
        activations = self._packing.unpack(sent)[0] if self._packing else sent
        return self.layers(*_two_rows_at_least([activations]))[: len(sent)]


class ServerHalf(Half):
    decoy_head: DecoyHead | None = None  # Not one of its layers, so that whatever trains those leaves it alone.

    def forward(self, sent: Tensor) -> Tensor:
        activations, *extras = self.packing.unpack(sent) if self.packing else [sent]
        activations = getattr(self, AFTER_CUT, _unchanged)(activations)
        logits = logits_of(self._run(_two_rows_at_least([activations, *extras]))[0])
        logits = logits[:1] if len(activations) == 1 else logits
        if (decoy := self.decoy_head) is None or not decoy.share:
            return logits
        return (1 - decoy.share) * logits + decoy.share * decoy(sent)


class Whole(nn.Module):
    """The halves joined again, with all of the model's weights, even those that its forward pass does not use."""

    def __init__(self, model: nn.Module, client: Half, server: Half) -> None:
        super().__init__()
        parameters = dict(model.named_parameters(recurse=False, remove_duplicate=False))
        saved = model.state_dict(keep_vars=True)
        for name in (*children(model), *parameters, *_buffers_of(model)):
            _adopt(self, model, name, saved=name in saved)
        self._halves = client, server
        vars(self)[STARTS] = vars(model).get(STARTS, {})

    def forward(self, inputs: Tensor) -> Tensor:
        return self._halves[1](self._halves[0](inputs))

    def train(self, mode: bool = True) -> Self:
        for half in self._halves:
            half.train(mode)
        return super().train(mode)


def _adopt(holder: nn.Module, model: nn.Module, path: str, *, saved: bool, shared: bool = False) -> None:
    """Give `holder` one of the model's layers or tensors, under the same path."""
    for parent in path.split(".")[:-1]:
        if not hasattr(holder, parent):
            holder.add_module(parent, nn.Module())
        holder = holder.get_submodule(parent)
    source, name = owner(model, path)
    member = getattr(source, name)
    if isinstance(member, nn.Module):
        # One dropout layer may serve both sides, which are not always in the same mode.
        holder.add_module(name, copy.copy(member) if shared and not member.state_dict() else member)
    elif isinstance(member, nn.Parameter) and name not in _buffers_of(source):
        holder.register_parameter(name, member)
    elif name in _buffers_of(source):
        holder.register_buffer(name, member, persistent=saved)
    else:  # A plain attribute, or a constant from tracing, stayed behind when the model moved.
        holder.register_buffer(name, member.to(next(model.parameters()).device), persistent=False)


def _buffers_of(layer: nn.Module) -> list[str]:
    return [name for name, _ in layer.named_buffers(recurse=False, remove_duplicate=False)]


def _two_rows_at_least(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """`squeeze()` would drop the rows of a batch of one, and BatchNorm refuses to take statistics of it."""
    return [torch.cat([each, each]) for each in tensors] if len(tensors[0]) == 1 else tensors


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor

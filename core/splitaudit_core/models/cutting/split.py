"""Cutting a model into the clients' first layers and the server's last N."""

import copy
from collections import OrderedDict
from dataclasses import dataclass

import torch
from torch import nn

from splitaudit_core.errors import InputError
from splitaudit_core.models.cutting.blocks import BlockCutter, listed_blocks
from splitaudit_core.models.cutting.cutter import Cutter
from splitaudit_core.models.cutting.gradients import STOPS_GRADIENT
from splitaudit_core.models.cutting.graphs import GraphCutter
from splitaudit_core.models.cutting.halves import (
    AFTER_CUT,
    BEFORE_CUT,
    BEFORE_MODEL,
    DECOY,
    ClientHalf,
    DecoyHead,
    ServerHalf,
    Whole,
)
from splitaudit_core.models.cutting.halves import Half as Half
from splitaudit_core.models.cutting.packing import Packing
from splitaudit_core.models.cutting.tracing import programs
from splitaudit_core.models.layers import children
from splitaudit_core.models.named_devices import NAMES_DEVICES, follow_inputs
from splitaudit_core.wire.named_tensors import CutFormat


@dataclass(frozen=True)
class SplitModel:
    """Move a model to its device before it is cut, since a buffer that moves is no longer shared."""

    whole: Whole
    client: Half
    server: Half

    @property
    def decoy(self) -> DecoyHead | None:
        return getattr(self.whole, DECOY, None)

    @property
    def device(self) -> torch.device:
        return next(self.client.parameters()).device

    @torch.no_grad()
    def cut_format(self, input_shape: tuple[int, ...]) -> CutFormat:
        """What crosses the cut. The server half can unpack it from now on, and the client half is left in eval mode."""
        example = torch.zeros(2, *input_shape, device=self.device)
        try:
            sent = self.client.eval()(example)
        except RuntimeError:  # Zeros may all be padding, and torch's transformers refuse a batch of empty sequences.
            sent = self.client(torch.ones_like(example))
        return self.client.packing.format if self.client.packing else CutFormat.of(sent, {})

    def activation_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of one row that the client half returns, with any extras packed into it."""
        return self.cut_format(input_shape).packed_shape

    def insert(self, name: str, before: nn.Module, after: nn.Module | None) -> None:
        """Add a layer on each side of the cut, nearer to it than any added earlier. Extras pass by it."""
        self._set(self.client, BEFORE_CUT, _added(self.client, BEFORE_CUT) | {name: before})
        if after is not None:
            self._set(self.server, AFTER_CUT, {name: after} | _added(self.server, AFTER_CUT))
        # The format may change, and copies that were made earlier keep theirs.
        self.client.packing = self.server.packing = copy.copy(self.client.packing)

    def prepend(self, name: str, layer: nn.Module) -> None:
        """Add a layer before the model's first, and after any added earlier."""
        self._set(self.client, BEFORE_MODEL, _added(self.client, BEFORE_MODEL) | {name: layer})

    def add_decoy(self, layers: nn.Module) -> None:
        """After every `insert`, since those change what crosses the cut."""
        self.whole.add_module(DECOY, head := DecoyHead(layers, self.server.packing).to(self.device))
        vars(self.server)[DECOY] = head

    def part_from_decoy(self) -> None:
        """The server half then gives its own logits without reading the decoy's share, which a GPU would wait for."""
        vars(self.server)[DECOY] = None

    def _set(self, half: Half, place: str, layers: dict[str, nn.Module]) -> None:
        half.add_module(place, sequence := nn.Sequential(OrderedDict(layers)).to(self.device))
        self.whole.add_module(place, sequence)


def cutter_for(model: nn.Module) -> Cutter:
    blocks = listed_blocks(model)
    return GraphCutter(model, programs(model)) if blocks is None else BlockCutter(model, blocks)


def counted_layers(model: nn.Module) -> int:
    return len(cutter_for(model).cuts())


def split(model: nn.Module, server_layers: int) -> SplitModel:
    """Give the server the last `server_layers` convolutions, linear layers or blocks, and all that follows them."""
    cuts = (cutter := cutter_for(model)).cuts()
    if not 1 <= server_layers < (count := len(cuts)):
        no_place = ". A cut needs a place that only one learned tensor passes"
        raise InputError(
            f"model.server_layers is {server_layers}, but the model has {count} layers and each side needs at least one"
            + (f": choose from 1 to {count - 1}" if count > 1 else no_place)
        )
    first, last = cutter.parts(server_layers)
    client = ClientHalf(model, first)
    server = ServerHalf(model, last, taken=client.members)
    client.stops_gradient = STOPS_GRADIENT in vars(model)
    for half in (client, server) if NAMES_DEVICES in vars(model) else ():
        follow_inputs(half)
    if extras := cuts[-server_layers].extras:
        client.packing = server.packing = Packing(extras, server_layers)
    on_client = {id(tensor) for tensor in client.state_dict(keep_vars=True).values()}
    for name, tensor in server.state_dict(keep_vars=True).items():
        if id(tensor) in on_client:
            raise InputError(f"model.server_layers is {server_layers}, but both sides of that cut use {name}")
    return SplitModel(Whole(model, client, server), client, server)


def _added(half: Half, place: str) -> dict[str, nn.Module]:
    return children(half.get_submodule(place)) if hasattr(half, place) else {}

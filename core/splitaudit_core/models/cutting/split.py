"""Cutting a model into the clients' first layers and the server's last N."""

import copy
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from splitaudit_core.errors import InputError
from splitaudit_core.models.copies import computed_attributes
from splitaudit_core.models.cutting.gradients import STOPS_GRADIENT, IgnoredStops
from splitaudit_core.models.cutting.program import Stretch, logits_of
from splitaudit_core.models.cutting.tracing import programs
from splitaudit_core.models.weights.loading import STARTS

# Defences may add layers under these names, at the end of the client half and at the start of the server half.
BEFORE_CUT, AFTER_CUT = "before_cut", "after_cut"


class Half(nn.Module):
    """One side of the cut. It shares the model's layers, under their own names."""

    ends_in_logits = False
    stops_gradient = False  # The model's forward pass freezes this half, or its first layers.
    unfrozen = False  # An attacker may train those layers all the same.

    def __init__(self, model: nn.Module, stretches: Mapping[bool, Stretch], taken: Collection[str] = ()) -> None:
        """`taken` names the layers that the other side has."""
        super().__init__()
        self._stretches = stretches
        self.members = list(dict.fromkeys(name for stretch in stretches.values() for name in stretch.members()))
        for name in self.members:
            self._adopt(model, name, shared=name in taken)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = self._modules.get(AFTER_CUT, _unchanged)(inputs)  # type: ignore[misc]
        # `squeeze()` would drop the rows of a batch of one, and BatchNorm refuses to take statistics of it.
        outputs = self._run(torch.cat([inputs, inputs]))[:1] if len(inputs) == 1 else self._run(inputs)
        return self._modules.get(BEFORE_CUT, _unchanged)(outputs)  # type: ignore[misc]

    def _run(self, inputs: Tensor) -> Tensor:
        wanted = self.stops_gradient and torch.is_grad_enabled() and (inputs.requires_grad or self.unfrozen)
        with IgnoredStops() if wanted else nullcontext():
            outputs = self._stretches[self.training].run(self, inputs)
        return logits_of(outputs) if self.ends_in_logits else outputs

    def __getstate__(self) -> dict[str, Any]:
        for layer, name, value in computed_attributes(self):
            setattr(layer, name, value.detach())
        return super().__getstate__()

    def _adopt(self, model: nn.Module, path: str, *, shared: bool) -> None:
        *parents, name = path.split(".")
        source, holder = model.get_submodule(".".join(parents)), self.get_submodule("")
        for parent in parents:
            holder = holder._modules.setdefault(parent, nn.Module())  # type: ignore[assignment]
        member = getattr(source, name)
        if name in source._buffers or (isinstance(member, Tensor) and not isinstance(member, nn.Parameter)):
            saved = name in source._buffers and name not in source._non_persistent_buffers_set
            holder.register_buffer(name, member, persistent=saved)
        else:
            # One dropout layer may serve both sides, which are not always in the same mode.
            twice = shared and isinstance(member, nn.Module) and not member.state_dict()
            setattr(holder, name, copy.copy(member) if twice else member)


class Whole(nn.Module):
    """The halves joined again, with all of the model's weights, even those that its forward pass does not use."""

    def __init__(self, model: nn.Module, client: Half, server: Half) -> None:
        super().__init__()
        for registry in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[registry].update(vars(model)[registry])
        self._halves = client, server
        vars(self)[STARTS] = vars(model).get(STARTS, {})

    def forward(self, inputs: Tensor) -> Tensor:
        return self._halves[1](self._halves[0](inputs))

    def train(self, mode: bool = True) -> Self:
        for half in self._halves:
            half.train(mode)
        return super().train(mode)


@dataclass(frozen=True)
class SplitModel:
    """Move a model to its device before it is cut, since a buffer that moves is no longer shared."""

    whole: Whole
    client: Half
    server: Half

    @property
    def device(self) -> torch.device:
        return next(self.client.parameters()).device

    @torch.no_grad()
    def activation_shape(self, image_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of one row at the cut. It leaves the client half in eval mode."""
        return tuple(self.client.eval()(torch.zeros(2, *image_shape, device=self.device)).shape[1:])

    def insert(self, name: str, before: nn.Module, after: nn.Module | None) -> None:
        """Add a layer on each side of the cut, nearer to it than any added earlier."""
        self._added(self.client, BEFORE_CUT).add_module(name, before.to(self.device))
        if after is not None:
            layers = self._added(self.server, AFTER_CUT)
            layers._modules = {name: after.to(self.device), **layers._modules}

    def _added(self, half: Half, place: str) -> nn.Module:
        if place not in half._modules:
            half._modules[place] = self.whole._modules[place] = nn.Sequential()
        return half.get_submodule(place)


def counted_layers(model: nn.Module) -> int:
    return len(programs(model)[False].cuts(model))


def split(model: nn.Module, server_layers: int) -> SplitModel:
    """Give the server the last `server_layers` convolutions, linear layers or blocks, and all that follows them."""
    if not 1 <= server_layers < (count := counted_layers(model)):
        remedy = f": choose from 1 to {count - 1}" if count > 1 else ". A cut needs a place that only one tensor passes"
        raise InputError(
            f"model.server_layers is {server_layers}, but the model has {count} layers and each side needs at least one"
            + remedy
        )
    first, last = {}, {}
    for training, program in programs(model).items():
        (start, crossing), end = program.cuts(model)[-server_layers], len(program.operations)
        first[training] = Stretch(program, range(start), -1, crossing)
        last[training] = Stretch(program, range(start, end), crossing, end - 1)
    client = Half(model, first)
    server = Half(model, last, taken=client.members)
    client.stops_gradient, server.ends_in_logits = STOPS_GRADIENT in vars(model), True
    on_client = {id(tensor) for tensor in client.state_dict(keep_vars=True).values()}
    for name, tensor in server.state_dict(keep_vars=True).items():
        if id(tensor) in on_client:
            raise InputError(f"model.server_layers is {server_layers}, but both sides of that cut use {name}")
    return SplitModel(Whole(model, client, server), client, server)


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor

"""Cutting a model that runs a list of blocks in order. It needs no tracing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from splitaudit_core.models.cutting.cutter import Cut, Part
from splitaudit_core.models.layers import children, weight_layers

MAX_BLOCK_LAYERS = 8  # A module with more weight layers than this is a container of blocks, and is looked into.


class BlockCutter:
    def __init__(self, model: nn.Module, blocks: Sequence[str]) -> None:
        """`blocks` are dotted paths. Each block takes what the one before it returns."""
        self._model, self._blocks = model, blocks

    def cuts(self) -> list[Cut]:
        return [Cut(place) for place, name in enumerate(self._blocks) if weight_layers(self._model.get_submodule(name))]

    def parts(self, server_layers: int) -> tuple[dict[bool, Part], dict[bool, Part]]:
        position = self.cuts()[-server_layers].position
        client, server = _Blocks(self._blocks[:position]), _Blocks(self._blocks[position:])
        return {False: client, True: client}, {False: server, True: server}


@dataclass(frozen=True)
class _Blocks:
    members: Sequence[str]

    def __call__(self, half: nn.Module, values: Sequence[Any]) -> list[Any]:
        (value,) = values
        for name in self.members:
            value = half.get_submodule(name)(value)
        return [value]


def listed_blocks(model: nn.Module) -> list[str] | None:
    """The paths of a plain Sequential's blocks. None for a model that must be traced."""
    if not is_plain_sequence(model):
        return None
    blocks = dict(_chain(model))
    return None if any(worth_opening(block, model) for block in blocks.values()) else list(blocks)


def is_plain_sequence(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward


def worth_opening(module: nn.Module, model: nn.Module) -> bool:
    layers = weight_layers(module)
    return layers > MAX_BLOCK_LAYERS or 1 < layers == weight_layers(model)


def _chain(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in children(module).items():
        if is_plain_sequence(child):
            yield from _chain(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child

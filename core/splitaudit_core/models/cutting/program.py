"""A model's forward pass as a list of operations, which can be cut in two and handed to another process."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.fx.node import map_aggregate
from torch.nn.utils.parametrize import ParametrizationList, is_parametrized

WEIGHTED_FUNCTIONS = {"conv1d", "conv2d", "conv3d", "einsum", "linear", "matmul", "mm"}


@dataclass(frozen=True)
class Result:
    """What the operation at this position returned. The images are at -1."""

    position: int


@dataclass(frozen=True)
class Attribute:
    name: str  # A tensor of the model's, by its dotted path.


@dataclass(frozen=True)
class Rows:
    """The size of the batch, which either side can read from its own input."""


@dataclass(frozen=True)
class Operation:
    kind: Literal["layer", "function", "method"]
    target: Any  # A layer's dotted path, a function, or a method's name.
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any] = field(default_factory=dict)
    frozen: bool = False  # The model runs it under `torch.no_grad()`.

    def operands(self) -> list[Any]:
        found: list[Any] = []
        map_aggregate((self.arguments, dict(self.keywords)), found.append)
        return found

    def members(self) -> Iterator[str]:
        """The paths of the layers and tensors that it uses."""
        if self.kind == "layer":
            yield self.target
        yield from (operand.name for operand in self.operands() if isinstance(operand, Attribute))

    def has_weight_matrix(self, model: nn.Module) -> bool:
        if self.kind == "layer":
            return weight_layers(model.get_submodule(self.target)) > 0
        name = getattr(self.target, "__name__", self.target)
        return name in WEIGHTED_FUNCTIONS and any(self.members())


@dataclass(frozen=True)
class Program:
    """It returns the result of its last operation."""

    operations: tuple[Operation, ...]

    def cuts(self, model: nn.Module) -> list[tuple[int, int]]:
        """For each counted layer or block: the position where it starts, and the one result that reaches it."""
        last_use, alive = self.last_uses(), {-1}
        starts, start = dict[tuple[int, int], None](), (0, -1)
        for position, operation in enumerate(self.operations):
            if len(alive) == 1:
                start = position, min(alive)
            if operation.has_weight_matrix(model):
                starts[start] = None
            alive = {each for each in (*alive, position) if last_use.get(each, -1) > position}
        return list(starts)

    def last_uses(self) -> dict[int, int]:
        return {
            operand.position: position
            for position, operation in enumerate(self.operations)
            for operand in operation.operands()
            if isinstance(operand, Result)
        }


class Stretch:
    """Consecutive operations of a program, from one tensor to another."""

    def __init__(self, program: Program, positions: range, source: int, output: int) -> None:
        self._operations = {position: program.operations[position] for position in positions}
        self._source, self._output = source, output
        self._finished: dict[int, list[int]] = {}
        for result, position in program.last_uses().items():
            if result != output:
                self._finished.setdefault(position, []).append(result)

    def members(self) -> list[str]:
        return [name for operation in self._operations.values() for name in operation.members()]

    def run(self, owner: nn.Module, inputs: Tensor) -> Tensor:
        results = {self._source: inputs}

        def look_up(operand: Any) -> Any:
            match operand:
                case Result(position):
                    return results[position]
                case Attribute(name):
                    return attrgetter(name)(owner)
                case Rows():
                    return len(inputs)
            return operand

        for position, operation in self._operations.items():
            arguments, keywords = map_aggregate((operation.arguments, dict(operation.keywords)), look_up)
            if operation.kind == "method":
                function, arguments = getattr(arguments[0], operation.target), arguments[1:]
            else:
                function = owner.get_submodule(operation.target) if operation.kind == "layer" else operation.target
            with torch.no_grad() if operation.frozen else nullcontext():
                results[position] = function(*arguments, **keywords)
            for finished in self._finished.get(position, ()):
                del results[finished]
        return results[self._output]


def logits_of(output: Any) -> Any:
    """A model may return its logits in a dict or an object, beside other things."""
    if isinstance(output, Tensor | Proxy):
        return output
    return output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)


def weight_layers(module: nn.Module) -> int:
    """How many convolutions, linear layers and the like it holds."""
    return sum(map(_has_own_matrix, module.modules()))


def _has_own_matrix(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
        return True
    if isinstance(layer, ParametrizationList):  # Its tensors count as those of the layer that it belongs to.
        return False
    weights = list(layer.parameters(recurse=False))
    weights += layer.get_submodule("parametrizations").parameters() if is_parametrized(layer) else ()
    # A scale for each channel may be shaped 1 x C x 1 x 1, and LayerNorm's may be shaped like an image.
    matrices = [weight for weight in weights if weight.squeeze().dim() > 1]
    return bool(matrices) and not isinstance(layer, nn.LayerNorm | nn.RMSNorm)

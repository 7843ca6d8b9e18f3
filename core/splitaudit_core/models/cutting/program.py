"""A model's forward pass as a list of operations, in plain data that can be handed to another process.

Layouts name these classes and their fields, so earlier run folders depend on them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn
from torch.fx import Proxy
from torch.fx.node import map_aggregate

from splitaudit_core.models.layers import weight_layers

WEIGHTED_FUNCTIONS = {"conv1d", "conv2d", "conv3d", "einsum", "linear", "matmul", "mm"}
INPUTS = -1  # Their position among the results.


@dataclass(frozen=True)
class Result:
    """What the operation at this position returned."""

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

    @property
    def name(self) -> str:
        """Of the layer, the function, the method, or the attribute that it reads."""
        return self.arguments[1] if self.target is getattr else getattr(self.target, "__name__", self.target)

    def operands(self) -> list[Any]:
        found: list[Any] = []
        map_aggregate((self.arguments, dict(self.keywords)), found.append)
        return found

    def results(self) -> list[int]:
        """The positions of the results that it uses."""
        return [operand.position for operand in self.operands() if isinstance(operand, Result)]

    def members(self) -> Iterator[str]:
        """The paths of the layers and tensors that it uses."""
        if self.kind == "layer":
            yield self.target
        yield from (operand.name for operand in self.operands() if isinstance(operand, Attribute))

    def has_weight_matrix(self, model: nn.Module) -> bool:
        if self.kind == "layer":
            return weight_layers(model.get_submodule(self.target)) > 0
        return self.name in WEIGHTED_FUNCTIONS and any(self.members())


@dataclass(frozen=True)
class Program:
    """It returns the result of its last operation."""

    operations: tuple[Operation, ...]


def logits_of(output: Any) -> Any:
    """A model may return its logits in a dict or an object, beside other things."""
    if isinstance(output, Tensor | Proxy):
        return output
    return output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)

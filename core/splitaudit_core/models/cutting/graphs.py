"""Cutting a traced model: torch.fx splits its graph, and generates the code of each side."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import chain
from typing import Any

import torch
from torch import fx, nn
from torch.fx.node import map_aggregate
from torch.fx.passes.split_utils import split_by_tags

from splitaudit_core.errors import InputError
from splitaudit_core.models.cutting.crossings import Crossing, crossings, extra_names
from splitaudit_core.models.cutting.cutter import Cut, Part
from splitaudit_core.models.cutting.program import INPUTS, Attribute, Program, Result, Rows

LITERALS = {bool, int, float, str, type(None)}


class GraphCutter:
    def __init__(self, model: nn.Module, programs: Mapping[bool, Program]) -> None:
        """`programs` are by whether the model is in training mode."""
        self._programs = programs
        self._crossings = {training: crossings(program, model) for training, program in programs.items()}

    def cuts(self) -> list[Cut]:
        return [Cut(each.position, extra_names(self._programs[False], each)) for each in self._crossings[False]]

    def parts(self, server_layers: int) -> tuple[dict[bool, Part], dict[bool, Part]]:
        widths = {training: [len(each.results) for each in found] for training, found in self._crossings.items()}
        if widths[False][-server_layers:] != widths[True][-server_layers:] or server_layers >= len(widths[True]):
            raise InputError(
                f"model.server_layers is {server_layers}, but other tensors cross that cut in training mode than in "
                "eval mode. Give the server fewer layers"
            )
        client, server = dict[bool, Part](), dict[bool, Part]()
        for training, program in self._programs.items():
            client[training], server[training] = _split(program, self._crossings[training][-server_layers])
        return client, server


class _Generated:
    """It hides the GraphModule from copies, since copying one is slow and unpickling one traces it again."""

    def __init__(self, module: fx.GraphModule, members: Sequence[str]) -> None:
        self.members, self._forward = members, type(module).forward
        self._values = next(node.name for node in module.graph.find_nodes(op="placeholder") if node.name != "half")

    def __call__(self, half: nn.Module, values: Sequence[Any]) -> Sequence[Any]:
        return self._forward(None, half=half, **{self._values: values})  # The code never uses its `self`.


def _split(program: Program, crossing: Crossing) -> tuple[Part, Part]:
    """The half is an argument of the graph. A GraphModule would hold layers itself, and none named `meta` or `code`."""
    graph, start, end = fx.Graph(), crossing.position, len(program.operations)
    half, inputs = graph.placeholder("half"), graph.placeholder("inputs")
    sent = _Side(program, half, "client", inputs, [INPUTS]).add(range(start), crossing.results)
    graph.output(_Side(program, half, "server", sent, crossing.results).add(range(start, end), [end - 1]))
    parts: Any = split_by_tags(fx.GraphModule(nn.Module(), graph), ["client", "server"])
    members = [list(operation.members()) for operation in program.operations]
    return _Generated(parts.client, [*chain(*members[:start])]), _Generated(parts.server, [*chain(*members[start:])])


class _Side:
    """Adds the nodes of one side to a graph, under its tag."""

    def __init__(self, program: Program, half: fx.Node, tag: str, values: fx.Node, results: Sequence[int]) -> None:
        """`values` is the list that this side is given, and `results` says what is in it."""
        self._program, self._half, self._tag = program, half, tag
        self._nodes = {result: self._call(operator.getitem, values, place) for place, result in enumerate(results)}
        self._first = self._nodes[results[0]]

    def add(self, positions: range, results: Sequence[int]) -> fx.Node:
        """Add these operations, and return the list of `results`."""
        for position in positions:
            operation = self._program.operations[position]
            arguments, keywords = map_aggregate((operation.arguments, dict(operation.keywords)), self._operand)
            if operation.kind == "method":
                function, arguments = self._call(getattr, arguments[0], operation.target), arguments[1:]
            else:
                function = self._operand(Attribute(operation.target) if operation.kind == "layer" else operation.target)
            call = _call_frozen if operation.frozen else operator.call
            self._nodes[position] = self._call(call, function, *arguments, **keywords)
        return self._call(list, [self._nodes[each] for each in results])

    def _operand(self, operand: Any) -> Any:
        match operand:
            case Result(position):
                return self._nodes[position]
            case Attribute(name):
                return reduce(partial(self._call, getattr), name.split("."), self._half)
            case Rows():
                return self._call(len, self._first)
        if type(operand) in LITERALS:
            return operand

        def constant() -> Any:  # fx would write its repr, which for a NumPy number or a function is not valid code.
            return operand

        return self._call(constant)

    def _call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> fx.Node:
        node = self._half.graph.call_function(function, arguments, keywords)
        node.tag = self._tag
        return node


def _call_frozen(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    with torch.no_grad():
        return function(*arguments, **keywords)

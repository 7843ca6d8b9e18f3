"""Where a program can be cut, and which of its results cross there."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from torch import nn

from splitaudit_core.models.cutting.program import INPUTS, Attribute, Operation, Program, Result

# Methods, attributes and functions that describe a tensor with Python values.
DESCRIBING = {
    *("len", "size", "shape", "dim", "ndim", "ndimension", "numel", "nelement", "stride", "item", "tolist"),
    *("dtype", "device", "layout", "is_cuda", "requires_grad", "is_contiguous", "is_floating_point", "finfo", "iinfo"),
}
PYTHON_MODULES = {"builtins", "math", "_operator"}  # Their functions return a tensor only if they are given one.


@dataclass(frozen=True)
class Crossing:
    position: int  # Of the server's first operation.
    results: tuple[int, ...]  # The activations, and then any extras.


def crossings(program: Program, model: nn.Module) -> list[Crossing]:
    """One for each counted layer or block. Extras cross only before the first cut that needs none."""
    single = single_crossings(program, model)
    limit = single[1].position if len(single) > 1 else len(program.operations)
    with_extras = _before_each_layer(program, model, _Dependencies(program, model).crossing)
    return [each for each in with_extras if each.position < limit] + single[1:]


def single_crossings(program: Program, model: nn.Module) -> list[Crossing]:
    """Those that the model has if only one result may cross."""
    return _before_each_layer(program, model, lambda alive: tuple(alive) if len(alive) == 1 else ())


def extra_names(program: Program, crossing: Crossing) -> tuple[str, ...]:
    """`inputs`, or the keyword that the server passes it under, or else the operation that made it."""
    keywords = {
        value.position: key
        for operation in reversed(program.operations[crossing.position :])
        for key, value in operation.keywords.items()
        if isinstance(value, Result)
    } | {INPUTS: "inputs"}
    names, seen = [], Counter[str]()
    for result in crossing.results[1:]:
        seen[name := keywords.get(result) or program.operations[result].name.strip("_")] += 1
        names.append(name if seen[name] == 1 else f"{name}:{seen[name]}")
    return tuple(names)


def _before_each_layer(
    program: Program, model: nn.Module, crossing: Callable[[Collection[int]], tuple[int, ...]]
) -> list[Crossing]:
    """The last place before each weight matrix where `crossing` accepts the results that are still needed."""
    last_use = {result: place for place, operation in enumerate(program.operations) for result in operation.results()}
    alive, latest, found = {INPUTS}, Crossing(0, (INPUTS,)), dict[Crossing, None]()
    for position, operation in enumerate(program.operations):
        if results := crossing(alive):
            latest = Crossing(position, results)
        if operation.has_weight_matrix(model):
            found[latest] = None
        alive = {each for each in (*alive, position) if last_use.get(each, INPUTS) > position}
    return list(found)


class _Dependencies:
    """What each result is computed from. Nothing is run, so every party finds the same."""

    def __init__(self, program: Program, model: nn.Module) -> None:
        weights = set(_weight_paths(model))
        self._tensors, self._learned = {INPUTS}, set[int]()
        self._from_inputs, self._from_values = {INPUTS}, {INPUTS}  # The second leaves out what only reads their shape.
        for position, operation in enumerate(program.operations):
            operands = set(operation.results())
            if self._returns_tensor(operation):
                self._tensors.add(position)
            if operands & self._learned or weights.intersection(operation.members()):
                self._learned.add(position)
            if operands & self._from_inputs:
                self._from_inputs.add(position)
            if operands & self._from_values and position in self._tensors:
                self._from_values.add(position)

    def crossing(self, alive: Collection[int]) -> tuple[int, ...]:
        """The activations and then the extras, or nothing if these results cannot cross."""
        if len(alive) == 1:
            return tuple(alive)
        learned, extras = self._learned.intersection(alive), set(alive) - self._learned
        if len(learned) == 1 and learned <= self._from_values and extras <= self._from_inputs & self._tensors:
            return (*learned, *sorted(extras))
        return ()

    def _returns_tensor(self, operation: Operation) -> bool:
        if operation.kind != "layer" and operation.name in DESCRIBING:
            return False
        if operation.kind == "method" or getattr(operation.target, "__module__", None) in PYTHON_MODULES:
            has_attribute = any(isinstance(each, Attribute) for each in operation.operands())
            return has_attribute or not self._tensors.isdisjoint(operation.results())
        return True


def _weight_paths(model: nn.Module) -> Iterator[str]:
    """Of saved floats, and of the layers that hold them. Buffers count, as a surrogate turns some into parameters."""
    for path, tensor in model.state_dict(keep_vars=True).items():
        while path and tensor.is_floating_point():
            yield path
            path = path.rpartition(".")[0]

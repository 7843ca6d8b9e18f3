"""Finding the program of an ordinary `nn.Module`."""

import inspect
import operator
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

from splitaudit_core.errors import InputError
from splitaudit_core.models.cutting.blocks import is_plain_sequence, listed_blocks, worth_opening
from splitaudit_core.models.cutting.crossings import single_crossings
from splitaudit_core.models.cutting.program import INPUTS, Attribute, Operation, Program, Result, Rows, logits_of
from splitaudit_core.models.layers import weight_layers

# Tracing patches nn.Module for every thread, so only `prepare` does it, and the programs travel with the model.
PROGRAMS = "_splitaudit_programs"
KINDS: dict[str, Any] = {"call_module": "layer", "call_function": "function", "call_method": "method"}


def programs(model: nn.Module) -> dict[bool, Program]:
    """The model's forward pass, by whether it is in training mode. A list of blocks needs none."""
    if listed_blocks(model) is not None:
        return {}
    if PROGRAMS not in vars(model):
        evaluating = _trace(model, training=False)
        if evaluating is None:
            raise InputError(
                "model.name: forward must take the inputs alone, and return logits (alone, or as `logits`)"
            )
        training = _trace(model, training=True)
        # A model with auxiliary heads has other layers in training mode, and the protocol has no loss for them.
        alike = (
            training is not None and len({len(single_crossings(each, model)) for each in (evaluating, training)}) == 1
        )
        vars(model)[PROGRAMS] = {False: evaluating, True: training if alike else evaluating}
    return vars(model)[PROGRAMS]


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True  # Else arithmetic on a buffer would be done once, before the weights are loaded.

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model, self._layers = model, set(model.modules())
        self.opaque: dict[nn.Module, str] = {}  # Those that could not be traced, and why.

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return module in self.opaque or not (is_plain_sequence(module) or worth_opening(module, self._model))

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        node.meta["frozen"] = not torch.is_grad_enabled()
        return node

    def create_args_for_root(self, *args: Any, **kwargs: Any) -> Any:
        forward, arguments = super().create_args_for_root(*args, **kwargs)
        return lambda *given: logits_of(forward(*given)), arguments

    def call_module(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if module not in self._layers and not module.state_dict():  # Made within forward, as in `nn.ReLU()(x)`.
            return forward(*args, **kwargs)
        return super().call_module(module, forward, args, kwargs)

    def blame(self, error: Exception) -> nn.Module:
        """Note the innermost module that was being traced, and return it."""
        name = next((name for name, _ in reversed(self.module_stack.values())), "")
        if not name or self.is_leaf_module(self._model.get_submodule(name), name):
            name = name.rpartition(".")[0]
        module = self._model.get_submodule(name)
        libraries = Path(torch.__file__).parent, Path(__file__).parent
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, libraries))]
        line = f" at {Path(own[-1].filename).name}, line {own[-1].lineno} (`{own[-1].line}`)" if own else ""
        self.opaque[module] = f"{name or 'forward'} of {type(module).__name__} cannot be traced{line}: {error}"
        return module


def _length(value: Any) -> Any:
    return value.tracer.create_proxy("call_function", len, (value,), {}) if isinstance(value, fx.Proxy) else len(value)


@contextmanager
def _traceable_len(model: nn.Module) -> Iterator[None]:
    """Python's own `len` insists on an integer, so the model's code gets another for a while."""
    scopes = [getattr(inspect.unwrap(type(layer).forward), "__globals__", {}) for layer in model.modules()]
    patched = []
    for scope in scopes:
        if "len" not in scope:
            scope["len"] = _length
            patched.append(scope)
    try:
        yield
    finally:
        for scope in patched:
            del scope["len"]


def _trace(model: nn.Module, *, training: bool) -> Program | None:
    modes = {module: module.training for module in model.modules()}
    opaque: dict[nn.Module, str] = {}
    try:
        while True:
            tracer = _Tracer(model.train(training))
            tracer.opaque = opaque
            try:
                with torch.enable_grad(), _traceable_len(model):
                    return _program(tracer.trace(model, _default_arguments(model)))
            except Exception as error:
                known = set(opaque)
                # A part that cannot be traced stays whole, unless it is the whole model.
                if (module := tracer.blame(error)) in known or weight_layers(module) == weight_layers(model):
                    raise InputError(
                        f"model.name: the model cannot be cut, because {opaque[module].rstrip('.')}. Move that code "
                        "into a small module of its own, which is never looked into, or return an nn.Sequential of "
                        "the model's blocks"
                    ) from None
    finally:
        for module, mode in modes.items():
            module.training = mode


def _default_arguments(model: nn.Module) -> dict[str, Any]:
    parameters = list(inspect.signature(model.forward).parameters.values())[1:]
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _program(graph: fx.Graph) -> Program | None:
    """None unless it maps one tensor to one result."""
    inputs, *options = (node for node in graph.nodes if node.op == "placeholder")
    (output,) = next(node for node in graph.nodes if node.op == "output").args
    if not isinstance(output, fx.Node):
        return None
    needed, operations = _needed(graph, output), list[Operation]()
    if any(option in needed for option in options):
        return None
    references: dict[fx.Node, Any] = {inputs: Result(INPUTS)}
    for node in (node for node in graph.nodes if node in needed and node is not inputs):
        if node.op == "get_attr":
            references[node] = Attribute(node.target)
        elif _counts_rows(node, inputs):
            references[node] = Rows()
        else:
            arguments, keywords = fx.node.map_arg((node.args, node.kwargs), references.__getitem__)
            references[node] = Result(len(operations))
            operations.append(Operation(KINDS[node.op], node.target, arguments, dict(keywords), node.meta["frozen"]))
    return Program(tuple(operations)) if references[output] == Result(len(operations) - 1) else None


def _needed(graph: fx.Graph, output: fx.Node) -> set[fx.Node]:
    """What the logits depend on. An operation whose result is dropped may still have changed its input in place."""
    needed, inputs = {output}, next(iter(graph.nodes))
    for node in reversed([node for node in graph.nodes if node <= output]):
        name = getattr(node.target, "__name__", node.target)
        in_place = node.op == "call_module" or node.kwargs.get("inplace") or (node.op != "get_attr" and name[-1] == "_")
        if node in needed or (in_place and not node.users and any(each in needed for each in node.all_input_nodes)):
            needed.add(node)
            needed.update(() if _counts_rows(node, inputs) else node.all_input_nodes)
    return needed


def _counts_rows(node: fx.Node, inputs: fx.Node) -> bool:
    """`len(inputs)`, `inputs.size(0)`, `inputs.shape[0]` or `inputs.size()[0]`."""
    if node.target is len:
        return node.args[0] is inputs
    if node.target is operator.getitem and node.args[1] == 0 and isinstance(shape := node.args[0], fx.Node):
        return (shape.target, shape.args) in ((getattr, (inputs, "shape")), ("size", (inputs,)))
    return node.op == "call_method" and (node.target, node.args) == ("size", (inputs, 0))

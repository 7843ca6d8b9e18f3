"""A description of what a model computes, apart from its weights, that does not depend on where or how it runs.

Outputs would not do, as their last digits vary with the machine. This lists the calls to torch that a pass makes in
each mode, and, for branches that the pass did not take, the user's code with the numbers that it reads.
"""

import hashlib
import inspect
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from splitaudit.victim.own_model import is_installed
from splitaudit_core.models.copies import trial
from splitaudit_core.models.nested import leaves


def behaviour_of(model: nn.Module, inputs: Tensor) -> bytes:
    lines = list(_code(model))
    for training in (False, True):
        with trial(model) as copy, _repeatable():
            own = inputs.clone()
            with _Calls(copy.train(training).state_dict(keep_vars=True) | {"": own}) as calls:
                copy(own)
        lines += calls.lines
    lines += [f"{name} {parameter.requires_grad}" for name, parameter in model.named_parameters()]
    return hashlib.sha256("\n".join(lines).encode()).digest()


class _Calls(TorchFunctionMode):
    """Lists calls, with each tensor by its name, by the call that made it, or else by its contents."""

    def __init__(self, named: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.lines: list[str] = []
        self._names = WeakIdKeyDictionary()
        self._names.update((tensor, name) for name, tensor in named.items())

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        operands = [self._describe(each) for each in leaves((args, kwargs))]
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]
        self.lines.append(f"{name} {operands} {list(kwargs)}")
        result = function(*args, **kwargs)
        for place, output in enumerate(leaves(result)):
            if isinstance(output, Tensor):
                self._names[output] = f"{len(self.lines)}:{place}"
        return result

    def _describe(self, value: object) -> str:
        if isinstance(value, Tensor) and value in self._names:
            return self._names[value]
        return repr(value) if isinstance(value, str | torch.dtype) else _numbers(value)


def _numbers(value: object) -> str:
    """Text is left out, as it may be a path."""
    if isinstance(value, Tensor):
        value = value.detach().to_dense().to(torch.complex128 if value.is_complex() else torch.float64).numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, list | tuple):
        return str([_numbers(each) for each in value])
    return repr(value) if isinstance(value, int | float | complex | np.number | None) else type(value).__name__


def _code(model: nn.Module) -> Iterator[str]:
    for name, layer in model.named_modules():
        seen: set[object] = set()
        methods = {key: value for kind in reversed(type(layer).__mro__) for key, value in vars(kind).items()}
        yield name
        yield from _reached((methods | vars(layer))["forward"], methods | vars(layer), seen)


def _reached(value: Any, attributes: Mapping[str, Any], seen: set[object]) -> Iterator[str]:
    """A function of the user's own, and whatever it names among its globals and its layer's `attributes`."""
    value = getattr(value, "__func__", value)
    if isinstance(value, type) and issubclass(value, torch.autograd.Function):
        for method in (value.forward, value.backward):
            yield from _reached(method, {}, seen)
    elif not isinstance(value, FunctionType):
        # A tensor may be left from an earlier pass, and the calls show those that are used.
        yield "" if any(isinstance(each, Tensor | np.ndarray) for each in leaves(value)) else _numbers(value)
    elif (function := inspect.unwrap(value)) not in seen and not is_installed(function.__module__ or ""):
        seen.add(function)
        names: set[str] = set()
        for code in _nested(function.__code__):
            constants = [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in code.co_consts]
            yield f"{code.co_code.hex()} {code.co_names} {[c for c in constants if not isinstance(c, CodeType)]}"
            names.update(code.co_names)
        outer = inspect.getclosurevars(function).nonlocals
        yield _numbers(function.__defaults__)
        for name in sorted(names | outer.keys()):
            for scope in (outer, function.__globals__, attributes):
                if name in scope and name != "training" and not name.startswith("__"):
                    yield from filter(None, _reached(scope[name], attributes, seen))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@contextmanager
def _repeatable() -> Iterator[None]:
    """For a model that draws from other generators than torch's, or turns a result into a Python number."""
    threads, python_state, numpy_state = torch.get_num_threads(), random.getstate(), np.random.get_state()
    torch.set_num_threads(1)
    random.seed(0)
    np.random.seed(0)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        random.setstate(python_state)
        np.random.set_state(numpy_state)

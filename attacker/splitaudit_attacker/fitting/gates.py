"""Letting an error in slope say which ReLUs should be open."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

GATE_WIDTH = 0.5  # In standard deviations of a ReLU's input.
GATE_STRENGTH = 0.1  # Near the solution a full-strength gate overshoots: its slope is taken on one side of the jump.
RELUS = {F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_}
CLAMPS = {
    getattr(owner, name + end) for owner in (torch, Tensor) for name in ("clamp", "clamp_min") for end in ("", "_")
}


def movable_gates(strength: float = GATE_STRENGTH) -> AbstractContextManager[object]:
    """A ReLU's second derivative is zero, so matching slopes would adjust weights but never where a unit switches.

    Within this block, values and slopes are as before, and that derivative is a narrow triangle. It applies to a ReLU
    that is written as a layer, a function, a method or a clamp at zero, in place or not.
    """
    return _MovableGates(strength)


class _MovableGates(TorchFunctionMode):
    def __init__(self, strength: float) -> None:
        super().__init__()
        self._strength = strength

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and (function in RELUS or (function in CLAMPS and _is_floor_at_zero(*args[1:], **kwargs))):
            if function.__name__.endswith("_") or kwargs.get("inplace"):
                return args[0].copy_(_Relu.apply(args[0].clone(), self._strength))
            return _Relu.apply(args[0], self._strength)
        return function(*args, **kwargs)


def _is_floor_at_zero(min: object = None, max: object = None, **others: object) -> bool:
    return isinstance(min, int | float) and min == 0 and max is None and not others


class _Relu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, strength: float) -> Tensor:
        context.save_for_backward(inputs)
        context.strength = strength
        return inputs.relu()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Gate.apply(gradient, *context.saved_tensors, context.strength), None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, signal: Tensor, inputs: Tensor, strength: float) -> Tensor:
        context.save_for_backward(signal, inputs)
        context.strength = strength
        return torch.ops.aten.threshold_backward(signal, inputs, 0)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        signal, inputs = context.saved_tensors
        width = GATE_WIDTH * inputs[:8].std().clamp(min=1e-6)
        triangle = (width - inputs.abs()).clamp_(min=0)
        pull = triangle.mul_(gradient).mul_(signal).mul_(context.strength / width**2)
        return torch.ops.aten.threshold_backward(gradient, inputs, 0), pull, None

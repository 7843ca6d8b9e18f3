"""Finding a module's weight matrices by watching it run, so that a function call counts as much as a layer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from splitaudit_core.models.cutting.program import WEIGHTED_FUNCTIONS
from splitaudit_core.models.layers import BatchNorm
from splitaudit_core.runtime.dropout import without_dropout


@dataclass(frozen=True)
class Product:
    """Of a weight matrix, or a kernel, with something that depends on the input."""

    weight: Tensor  # Where the matrix is computed, as under weight norm, the smallest of its parameters.
    biases: Sequence[Tensor]
    input_size: float  # Had every earlier product given results of unit size.


@dataclass(frozen=True)
class Survey:
    products: list[Product]
    after_last: list[Tensor]  # The vectors and numbers that are used after the last product.
    logit_size: float  # Had that product given results of unit size.


def survey(module: nn.Module, inputs: Tensor) -> Survey:
    inputs = inputs.detach().requires_grad_()
    with repeatable(module.requires_grad_()), torch.enable_grad(), _Watcher(inputs) as watcher:
        logits = module(inputs.clone())
    return Survey(watcher.products, watcher.after_last, size(centred(logits)))


def size(tensor: Tensor) -> float:
    """The root mean square."""
    return float(tensor.detach().float().square().mean().sqrt())


def centred(logits: Tensor) -> Tensor:
    """A softmax ignores each row's mean."""
    return logits - logits.mean(1, keepdim=True)


@contextmanager
def repeatable(module: nn.Module) -> Iterator[None]:
    """Without dropout, and with BatchNorm's running statistics neither read nor written."""
    modes = {layer: layer.training for layer in module.modules()}
    with normalised_by_batch(module.eval()), without_dropout():
        yield
    for layer, mode in modes.items():
        layer.training = mode


@contextmanager
def normalised_by_batch(module: nn.Module) -> Iterator[None]:
    """For a module in eval mode. Its running statistics stay as they are."""
    layers = [layer for layer in batch_norms(module) if layer.track_running_stats]
    for layer in layers:
        layer.training, layer.track_running_stats = True, False
    try:
        yield
    finally:
        for layer in layers:
            layer.training, layer.track_running_stats = False, True


def batch_norms(module: nn.Module) -> list[BatchNorm]:
    return [layer for layer in module.modules() if isinstance(layer, BatchNorm)]


class _Watcher(TorchFunctionMode):
    def __init__(self, inputs: Tensor) -> None:
        super().__init__()
        self._inputs = inputs
        self.products: list[Product] = []
        self.after_last: list[Tensor] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        operands = [each for each in (*args, *(kwargs or {}).values()) if isinstance(each, Tensor)]
        if getattr(function, "__name__", "").strip("_") in WEIGHTED_FUNCTIONS:
            sources = {each: _leaves(each) for each in operands}
            data = [each for each in operands if self._inputs in sources[each]]
            matrices = [
                leaf
                for each in operands
                if self._inputs not in sources[each]
                for leaf in sources[each]
                if leaf.dim() > 1
            ]
            if data and matrices:
                biases = [each for each in operands if isinstance(each, nn.Parameter) and each.dim() == 1]
                self.products.append(Product(min(matrices, key=Tensor.numel), biases, size(data[0])))
                self.after_last = []
                return result / (size(result) or 1)
        self.after_last += [each for each in operands if isinstance(each, nn.Parameter) and each.squeeze().dim() < 2]
        return result


def upstream(last: Node | None) -> list[Node]:
    """Every step of the autograd graph that leads to this one, in a repeatable order."""
    nodes, seen = [last] if last else [], set()
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


def _leaves(tensor: Tensor) -> dict[Tensor, None]:
    """The inputs and parameters that it was computed from."""
    if tensor.grad_fn is None:
        return {tensor: None} if tensor.requires_grad else {}
    return dict.fromkeys(node.variable for node in upstream(tensor.grad_fn) if hasattr(node, "variable"))

"""Fitting a surrogate to gradients takes a second derivative, which some of torch's kernels lack."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel


@contextmanager
def twice_differentiable(module: nn.Module) -> Iterator[None]:
    with sdpa_kernel(SDPBackend.MATH), computed_by(module, nn.Hardsigmoid, lambda x: (x / 6 + 0.5).clamp(0, 1)):
        yield


@contextmanager
def computed_by(module: nn.Module, kind: type[nn.Module], function: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Within this block, every layer of exactly this kind calls `function` instead."""
    layers = [layer for layer in module.modules() if type(layer) is kind]
    for layer in layers:
        vars(layer)["forward"] = function
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]

"""Parts of a model that its forward pass freezes, with `torch.no_grad()`, `.detach()` or the like."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from splitaudit_core.models.copies import trial
from splitaudit_core.models.cutting.program import logits_of
from splitaudit_core.models.nested import leaves

STOPS_GRADIENT = "_splitaudit_stops_gradient"  # Set on a model whose logits have no gradient for its input.
DETACHING = (Tensor.detach, Tensor.detach_, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


class Usage(TorchFunctionMode):
    """Notes the ids of the tensors that are used within this block."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.ids.update(id(each) for each in leaves((args, kwargs)) if isinstance(each, Tensor))
        return function(*args, **(kwargs or {}))


class IgnoredStops(TorchFunctionMode):
    """Within this block nothing stops a gradient. Whoever holds a frozen part can differentiate it all the same."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in DETACHING and not args[0].is_leaf:
            return args[0]
        kwargs = kwargs or {}
        if not any(isinstance(each, Tensor) and each.requires_grad for each in leaves((args, kwargs))):
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if name.endswith("_") and not name.endswith("__") and args[0].is_leaf:  # It updates a layer's own state.
            return function(*args, **kwargs)
        with torch.inference_mode(False), torch.enable_grad():
            return function(*args, **kwargs)


def reached(outputs: Tensor, tensors: Sequence[Tensor]) -> list[bool]:
    """Whether the outputs have a gradient for each of the tensors. Nothing is computed."""
    sources, seen, waiting = set(), set(), [outputs.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            sources.add(id(getattr(node, "variable", None)))
            waiting += [following for following, _ in node.next_functions]
    return [id(tensor) in sources for tensor in tensors]


def passes_gradient(module: nn.Module, inputs: Tensor) -> bool:
    """In both modes, as a server may be in either."""
    inputs = inputs.detach().clone().requires_grad_()
    with trial(module) as copy:
        return all(reached(logits_of(copy.train(mode)(inputs.clone())), [inputs])[0] for mode in (False, True))


def mark_frozen(model: nn.Module, inputs: Tensor) -> None:
    """Clear `requires_grad` of what training uses but cannot reach, so that no decay or penalty moves it either."""
    with trial(model) as copy:
        with Usage() as usage:
            logits = logits_of(copy.train()(inputs.clone()))
        parameters = list(copy.parameters())
        for own, copied, learns in zip(model.parameters(), parameters, reached(logits, parameters), strict=True):
            if id(copied) in usage.ids and not learns:
                own.requires_grad_(False)
    if not passes_gradient(model, inputs):
        vars(model)[STOPS_GRADIENT] = True

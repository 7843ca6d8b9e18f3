"""A model's forward pass may name a device, as in `x.to(DEVICE)`. It runs where its inputs are all the same."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from splitaudit_core.models.copies import trial

NAMES_DEVICES = "_splitaudit_names_devices"


def mark_named_devices(model: nn.Module, inputs: Tensor) -> None:
    """Only such a model pays for having its calls watched."""
    # Whatever else is wrong with the model, the checks that follow will explain it.
    with trial(model) as copy, _OneDevice(inputs.device) as watch, suppress(Exception):
        for training in (False, True):
            copy.train(training)(inputs.clone())
    if watch.named:
        vars(model)[NAMES_DEVICES] = True
    if watch.named - {inputs.device}:
        follow_inputs(model)


def follow_inputs(module: nn.Module) -> None:
    module.register_forward_pre_hook(_enter)
    module.register_forward_hook(_leave, always_call=True)


def _enter(_: nn.Module, arguments: Sequence[Tensor]) -> None:
    _OneDevice(arguments[0].device).__enter__()


def _leave(_: nn.Module, arguments: Sequence[Tensor], output: object) -> None:
    _OneDevice(arguments[0].device).__exit__(None, None, None)  # torch keeps the modes on a stack.


class _OneDevice(TorchFunctionMode):
    """`.cpu()` is left alone, since a model that calls it may go on to `.numpy()`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self.named = device, set[torch.device]()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if function is Tensor.cuda:
            function, args, kwargs = Tensor.to, (args[0], "cuda"), {}
        if function is Tensor.to and len(args) > 1:
            args = (args[0], self._replaced(args[1]), *args[2:])
        if "device" in kwargs:
            kwargs["device"] = self._replaced(kwargs["device"])
        return function(*args, **kwargs)

    def _replaced(self, value: object) -> object:
        if not isinstance(value, str | int | torch.device):
            return value
        self.named.add(torch.device("cuda", value) if isinstance(value, int) else torch.device(value))
        return self._device

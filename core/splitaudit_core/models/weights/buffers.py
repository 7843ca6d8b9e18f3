"""Saved buffers whose values an attacker does not know, and so must fit."""

import re
from collections.abc import Collection, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from splitaudit_core.models.copies import trial
from splitaudit_core.models.cutting.gradients import Usage
from splitaudit_core.models.cutting.program import logits_of
from splitaudit_core.models.weights.loading import STARTS, own_buffers, owner
from splitaudit_core.runtime.compute import all_finite

# Words in a buffer's name.
SPREADS = {"var", "vars", "variance", "variances", "std", "stds", "stddev", "sigma"}
CENTRES = {"mean", "means", "mu", "bias", "offset", "shift", "center", "centre", "log", "logvar"}
COVARIANCES = {"cov", "covariance", "precision"}
SMALLEST = 1e-4  # Of a value that must stay positive.


def guessed_start(name: str, like: Tensor) -> Tensor:
    """From the name and the shape alone."""
    words = _words(name)
    if "mask" in words or _is_spread(name):
        return torch.ones_like(like)
    if like.squeeze().dim() <= 1:
        return torch.full_like(like, not words & CENTRES)
    if words & COVARIANCES and like.shape[-1] == like.shape[-2]:
        return torch.eye(like.shape[-1], device=like.device).expand_as(like).clone()
    return nn.init.xavier_uniform_(torch.empty_like(like))


def updated_buffers(module: nn.Module, inputs: Tensor) -> set[str]:
    """Those that a pass in training mode writes to."""
    with trial(module) as copy:
        before = {name: _WriteCheck(value) for name, value in own_buffers(copy).items()}
        copy.train()(inputs.clone())
        after = own_buffers(copy)
    return {name for name, check in before.items() if check.written(after[name])}


class _WriteCheck:
    """Sees even a write that leaves the values as they were, since autograd refuses a saved tensor after one."""

    def __init__(self, buffer: Tensor) -> None:
        self._buffer, self._values = buffer, buffer.clone()
        self._factor = torch.ones((), device=buffer.device, requires_grad=True)
        self._product = self._factor * buffer

    def written(self, now: Tensor) -> bool:
        try:
            torch.autograd.grad(self._product, self._factor, torch.ones_like(self._product))
        except RuntimeError:
            return True
        return now is not self._buffer or not now.equal(self._values)


def unfittable_buffers(module: nn.Module, names: Collection[str], inputs: Tensor) -> set[str]:
    """Those of `names` that a pass in eval mode uses, but has no gradient for."""
    if not names:
        return set()
    with trial(module) as copy:
        buffers = [copy.get_buffer(name).requires_grad_() for name in names]
        try:
            with Usage() as usage:
                outputs = logits_of(copy.eval()(inputs.clone().requires_grad_().clone()))
            gradients = torch.autograd.grad(outputs.sum(), buffers, allow_unused=True)
        except RuntimeError:  # Some operation refuses a tensor that needs a gradient, and the error does not name it.
            if len(names) == 1:
                return set(names)
            return {found for name in names for found in unfittable_buffers(module, [name], inputs)}
    found = zip(names, buffers, gradients, strict=True)
    return {name for name, buffer, gradient in found if gradient is None and id(buffer) in usage.ids}


def positive_buffers(module: nn.Module, names: Collection[str], inputs: Tensor) -> set[str]:
    """Those of `names` that are named as spreads, or under a root or a logarithm."""
    found = set(filter(_is_spread, names))
    with trial(module) as copy, torch.no_grad():
        buffers = {name: copy.get_buffer(name).abs_().add_(SMALLEST) for name in names}
        for name in buffers.keys() - found:
            buffers[name].neg_()
            try:
                finite = all_finite(copy.eval()(inputs.clone()))
            except (RuntimeError, ValueError):
                finite = False
            found |= set() if finite else {name}
            buffers[name].neg_()
    return found


def make_parameters(model: nn.Module, names: Collection[str], positive: Collection[str]) -> None:
    """Turn buffers into parameters of the same names. Tied ones stay tied."""
    parameters = {}
    for name in names:
        buffer = model.get_buffer(name)
        parameters[id(buffer)] = nn.Parameter(buffer.abs() if name in positive else buffer.clone())
    for name, buffer in own_buffers(model).items():
        if id(buffer) in parameters:
            layer, key = owner(model, name)
            delattr(layer, key)
            layer.register_parameter(key, parameter := parameters[id(buffer)])
            vars(model).setdefault(STARTS, {})[name] = parameter.detach().clone()


def keep_positive(half: nn.Module, whole: nn.Module, names: Collection[str]) -> None:
    """Clamp these parameters before they are used or saved, whatever optimiser moved them."""

    def clamp(module: nn.Module, *_: object) -> None:
        for name in names:
            module.get_parameter(name).data.clamp_(min=SMALLEST)

    half.register_forward_pre_hook(clamp)
    whole.register_state_dict_pre_hook(clamp)


def keep_updating(half: nn.Module, names: Collection[str]) -> None:
    """These parameters are buffers again during a pass in training mode, as the model's own code writes to them."""
    held: dict[str, nn.Parameter] = {}
    half.register_forward_pre_hook(partial(_as_buffers, names, held))
    half.register_forward_hook(partial(_as_parameters, held), always_call=True)


def _as_buffers(names: Collection[str], held: dict[str, nn.Parameter], half: nn.Module, *_: object) -> None:
    for name in names if half.training else ():
        layer, key = owner(half, name)
        held[name] = half.get_parameter(name)
        delattr(layer, key)
        layer.register_buffer(key, held[name].detach().clone())


def _as_parameters(held: Mapping[str, nn.Parameter], half: nn.Module, *_: object) -> None:
    for name, parameter in held.items() if half.training else ():
        layer, key = owner(half, name)
        parameter.data.copy_(half.get_buffer(name).detach())
        delattr(layer, key)
        layer.register_parameter(key, parameter)


def _words(name: str) -> set[str]:
    return set(re.split("[^a-z]+", name.rpartition(".")[2].lower()))


def _is_spread(name: str) -> bool:
    return bool(_words(name) & SPREADS) and "log" not in _words(name)

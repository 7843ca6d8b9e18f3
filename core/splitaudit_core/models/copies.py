"""Copies of a user's model: without its wrappers, or for a pass that must leave no trace."""

import copy
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from splitaudit_core.errors import InputError
from splitaudit_core.models.torch_internals import COMPILED_CHILD, COMPILED_FROM
from splitaudit_core.runtime.seeds import drawing_from, generator_for

QUANTISED = ("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized", "torchao.")


def plain_copy(model: nn.Module) -> nn.Module:
    """In float32 on the CPU, with what DataParallel, DistributedDataParallel or torch.compile wraps in its place."""
    _refuse_converted(model)
    memo = _detached_attributes(model)
    with copying():
        for layer in reversed(list(model.modules())):  # Inner wrappers first.
            if (inner := _wrapped(layer)) is not None:
                memo[id(layer)] = copy.deepcopy(inner, memo)
        plain = copy.deepcopy(model, memo)
    for layer in plain.modules():
        if hasattr(vars(layer).get("forward"), COMPILED_FROM):
            del layer.forward
    return plain.to("cpu", torch.float32)


@contextmanager
def trial[ModuleT: nn.Module](model: ModuleT) -> Iterator[ModuleT]:
    """A copy that shares only the memory of the parameters, with gradients on and random numbers of its own."""
    memo = _detached_attributes(model)
    memo |= {id(each): nn.Parameter(each.detach(), each.requires_grad) for each in model.parameters()}
    device = next(model.parameters(), torch.empty(0)).device
    with drawing_from(generator_for("trial"), device), torch.enable_grad():
        yield copy.deepcopy(model, memo)


@contextmanager
def copying() -> Iterator[None]:
    try:
        yield
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise InputError(f"model.name: the model cannot be copied to other processes: {error}") from None


def computed_attributes(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Tensors that a pass left on a layer, as weight norm and pruning do. torch refuses to copy them."""
    for layer in model.modules():
        for name, value in list(vars(layer).items()):
            if isinstance(value, Tensor) and not value.is_leaf:
                yield layer, name, value


def _detached_attributes(model: nn.Module) -> dict[int, Any]:
    tensors = [*(value for _, _, value in computed_attributes(model)), *model.buffers()]
    return {id(value): value.detach().clone() for value in tensors if not value.is_leaf}


def _wrapped(layer: nn.Module) -> nn.Module | None:
    if isinstance(layer, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return layer.module
    return dict(layer.named_children()).get(COMPILED_CHILD)  # Importing torch.compile's class would take seconds.


def _refuse_converted(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        tensors = [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]
        if isinstance(layer, torch.jit.ScriptModule):
            problem = "is TorchScript, which cannot be cut: give the nn.Module that it was made from"
        elif any(map(nn.parameter.is_lazy, tensors)):
            problem = "is lazy: pass one batch through the model first"
        elif type(layer).__module__.startswith(QUANTISED) or any(map(_is_quantised, tensors)):
            problem = "is quantised, so it has no gradients to send: give the model as it was before quantisation"
        elif hasattr(type(layer).forward, COMPILED_FROM) and _wrapped(layer) is None:
            problem = "has @torch.compile on its forward: remove that, or compile the whole model instead"
        elif type(layer).get_extra_state is not nn.Module.get_extra_state:
            problem = "has get_extra_state, and only tensors can be saved: keep that state in buffers"
        else:
            continue
        raise InputError(f"model.name: {f'the layer {name}' if name else 'the model'} {problem}")


def _is_quantised(tensor: Tensor) -> bool:
    if tensor.is_quantized or type(tensor).__module__.startswith(QUANTISED):
        return True
    return tensor.dtype == torch.int8 and tensor.dim() > 1 and int(tensor.min()) < -1  # Neither a mask nor indices.

"""Giving a surrogate's BatchNorm layers statistics that suit real images, without any real images."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from splitaudit_attacker.workbench import CHUNK, Workbench


def has_batch_norm(module: nn.Module) -> bool:
    return any(isinstance(layer, _BatchNorm) for layer in module.modules())


def with_batch_statistics(module: nn.Module) -> nn.Module:
    """A copy that normalises by each batch, but has dropout off."""
    twin = copy.deepcopy(module).eval()
    for layer in twin.modules():
        if isinstance(layer, _BatchNorm):
            layer.train()
    return twin


@torch.no_grad()
def estimate_statistics(module: nn.Module, inputs: Tensor) -> None:
    """Replace the running statistics by those of `inputs`."""
    twin = with_batch_statistics(module)
    for layer in twin.modules():
        if isinstance(layer, _BatchNorm):
            layer.reset_running_stats()
            layer.momentum = None
    for batch in inputs.tensor_split(max(1, len(inputs) // CHUNK)):
        twin(batch.clone() if len(batch) > 1 else torch.cat([batch, batch]))
    module.load_state_dict(twin.state_dict())

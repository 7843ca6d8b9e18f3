"""Giving a surrogate's BatchNorm layers statistics that suit real images, without any real images."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from splitaudit_attacker.workbench import CHUNK, Workbench
from splitaudit_core.data.images import normalise
from splitaudit_core.data.shapes import random_shapes

STAND_INS = 512


@torch.no_grad()
def adapt_to_real_images(bench: Workbench) -> None:
    """Mend the statistics of server-side layers that were fitted to synthetic images.

    The client half learned to expect what its BatchNorm layers make of real images: zero mean and unit variance in
    every channel. Normalising by the batch does the same to any images, whose activations then pass for real ones.
    """
    if has_batch_norm(bench.surrogate.client) and has_batch_norm(bench.surrogate.server):
        image_format, client = bench.architecture.images, with_batch_statistics(bench.surrogate.client)
        pixels = random_shapes(STAND_INS, image_format.shape, bench.generator).to(bench.engine.device)
        activations = torch.cat([client(normalise(batch, image_format)) for batch in pixels.split(CHUNK)])
        estimate_statistics(bench.surrogate.server, activations)


@torch.no_grad()
def estimate_statistics(module: nn.Module, inputs: Tensor) -> None:
    """Replace the running statistics by those of `inputs`."""
    twin = with_batch_statistics(module)
    for batch in inputs.tensor_split(max(1, len(inputs) // CHUNK)):
        twin(batch.clone() if len(batch) > 1 else torch.cat([batch, batch]))
    module.load_state_dict(twin.state_dict())


def has_batch_norm(module: nn.Module) -> bool:
    return any(isinstance(layer, _BatchNorm) for layer in module.modules())


def with_batch_statistics(module: nn.Module) -> nn.Module:
    """A copy with dropout off that normalises by each batch, and keeps the plain mean of those statistics."""
    twin = copy.deepcopy(module).eval()
    for layer in twin.modules():
        if isinstance(layer, _BatchNorm):
            layer.train().reset_running_stats()
            layer.momentum = None
    return twin

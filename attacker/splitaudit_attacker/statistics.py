"""Giving a surrogate's BatchNorm layers statistics that suit real images, without any real images."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from splitaudit_attacker.workbench import CHUNK, Workbench
from splitaudit_core.data.images import normalise
from splitaudit_core.data.shapes import random_shapes
from splitaudit_core.files import snapshot

STAND_INS = 512


@torch.no_grad()
def adapt_to_real_images(bench: Workbench) -> None:
    """Mend the statistics of server-side layers that were fitted to synthetic images.

    The client half learned to expect what its BatchNorm layers make of real images: zero mean and unit variance in
    every channel. Normalising by the batch does the same to any images, whose activations then pass for real ones.
    """
    client, server, image_format = bench.surrogate.client, bench.surrogate.server, bench.architecture.images
    if _batch_norms(client) and _batch_norms(server):
        pixels = random_shapes(STAND_INS, image_format.shape, bench.generator).to(bench.engine.device)
        received = snapshot(client.state_dict())
        with _batch_statistics(client):
            activations = torch.cat([client(normalise(batch, image_format)) for batch in pixels.split(CHUNK)])
        client.load_state_dict(received)
        estimate_statistics(server, activations)


@torch.no_grad()
def estimate_statistics(module: nn.Module, inputs: Tensor) -> None:
    """Replace the running statistics by those of `inputs`."""
    with _batch_statistics(module):
        for batch in inputs.tensor_split(max(1, len(inputs) // CHUNK)):
            module(batch.clone() if len(batch) > 1 else torch.cat([batch, batch]))


@contextmanager
def _batch_statistics(module: nn.Module) -> Iterator[None]:
    """Normalise by each batch with dropout off, and keep the plain mean of those statistics. Ends in eval mode."""
    momenta = {layer: layer.momentum for layer in _batch_norms(module.eval())}
    for layer in momenta:
        layer.train().reset_running_stats()
        layer.momentum = None
    yield
    for layer, momentum in momenta.items():
        layer.eval().momentum = momentum


def _batch_norms(module: nn.Module) -> list[_BatchNorm]:
    return [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]

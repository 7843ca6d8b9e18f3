"""Cutting a model into the clients' first layers and the server's last N."""

from collections import OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from splitaudit_core.errors import InputError


@dataclass(frozen=True)
class SplitModel:
    """A model and its two halves, which share its layers and keep its parameter names."""

    whole: nn.Module
    client: nn.Module
    server: nn.Module

    @torch.no_grad()
    def activation_shape(self, image_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of one row at the cut. It leaves the client half in eval mode."""
        device = next(self.client.parameters()).device
        return tuple(self.client.eval()(torch.zeros(2, *image_shape, device=device)).shape[1:])


def split(model: nn.Module, server_layers: int) -> SplitModel:
    """Give the server the last `server_layers` convolutions, linear layers or blocks, and all that follows them."""
    if not _is_plain_sequence(model):
        raise InputError(
            f"model.name: a {type(model).__name__} cannot be cut. Return a torch.nn.Sequential of the model's "
            "layers or blocks, with no forward method of its own"
        )
    layers = dict(_layers(model))
    names = list(layers)
    counted = [name for name, layer in layers.items() if any(map(_has_weight_matrix, layer.modules()))]
    if not 1 <= server_layers < len(counted):
        raise InputError(
            f"model.server_layers is {server_layers}, but the model has {len(counted)} layers and each side needs "
            "at least one" + (f": choose from 1 to {len(counted) - 1}" if len(counted) > 1 else "")
        )
    cut = names.index(counted[-server_layers])
    client, server = _select(model, names[:cut]), _select(model, names[cut:])
    on_client = {id(tensor) for tensor in (*client.parameters(), *client.buffers())}
    for name, tensor in (*server.named_parameters(), *server.named_buffers()):
        if id(tensor) in on_client:
            raise InputError(f"model.server_layers is {server_layers}, but both sides of that cut use {name}")
    return SplitModel(model, client, server)


def _has_weight_matrix(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
        return True
    # A scale for each channel may be shaped 1 x C x 1 x 1, and LayerNorm's may be shaped like an image.
    matrices = [weight for weight in layer.parameters(recurse=False) if weight.squeeze().dim() > 1]
    return bool(matrices) and not isinstance(layer, nn.LayerNorm | nn.RMSNorm)


def _is_plain_sequence(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    # named_children would skip a layer that appears twice, such as a shared ReLU.
    return ((name, child) for name, child in module._modules.items() if child is not None)


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in _children(module):
        if _is_plain_sequence(child):
            yield from _layers(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def _select(module: nn.Module, names: Collection[str], prefix: str = "") -> nn.Sequential:
    kept: OrderedDict[str, nn.Module] = OrderedDict()
    for name, child in _children(module):
        if prefix + name in names:
            kept[name] = child
        elif _is_plain_sequence(child) and len(part := _select(child, names, f"{prefix}{name}.")):
            kept[name] = part
    return nn.Sequential(kept)

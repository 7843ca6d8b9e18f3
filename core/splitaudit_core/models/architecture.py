"""What every party knows of the model, and the model that each builds from it."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import nn

from splitaudit_core.defences import AnyDefence, Defence
from splitaudit_core.models.builtin.mobilenet import mobilenet_v2
from splitaudit_core.models.builtin.resnet import resnet
from splitaudit_core.models.builtin.vgg import EXTRA_LAYERS, Variant, vgg11
from splitaudit_core.models.copies import trial
from splitaudit_core.models.cutting.split import SplitModel, split
from splitaudit_core.models.layout import pack_layout as pack_layout
from splitaudit_core.models.layout import unpack_layout
from splitaudit_core.models.weights.buffers import (
    keep_positive,
    keep_updating,
    make_parameters,
    positive_buffers,
    unfittable_buffers,
    updated_buffers,
)
from splitaudit_core.models.weights.loading import own_buffers
from splitaudit_core.runtime.compute import Compute
from splitaudit_core.settings import ImageFormat, Settings

BUILT_IN: dict[str, Callable[..., nn.Module]] = {
    "vgg11": vgg11,
    "resnet18": partial(resnet, (64, 128, 256, 512), 2, projection=True),
    "resnet20": partial(resnet, (16, 32, 64), 3, projection=False),
    "resnet32": partial(resnet, (16, 32, 64), 5, projection=False),
    "mobilenetv2": mobilenet_v2,
}
LAYOUT = "layout.pickle"


class Architecture(Settings):
    """What every party knows: the model's layout, its cut and its defences. A user's own layout is in a file."""

    name: str
    width: float
    server_layers: int
    classes: int
    images: ImageFormat
    defences: tuple[AnyDefence, ...] = ()


def build_split(
    architecture: Architecture, folder: Path, compute: Compute | None = None, variant: Variant = "same"
) -> SplitModel:
    """The model of a party's folder, cut, with random weights. Without an engine it stays on the CPU."""
    return _cut(_blank(architecture, folder, variant)[0], architecture, compute, variant)


def build_surrogate(architecture: Architecture, folder: Path, compute: Compute, variant: Variant) -> SplitModel:
    """An attacker's model, before it is fitted. The server's buffers that it does not know are parameters in it."""
    model, unknown = _blank(architecture, folder, variant)
    halves = _cut(model, architecture, compute, variant)
    if names := [name for name in own_buffers(halves.server) if name in unknown]:
        with trial(halves.client) as client:
            activations = client.eval()(torch.randn(2, *architecture.images.shape, device=compute.device)).detach()
        unfittable = unfittable_buffers(halves.server, names, activations)
        names = [name for name in names if name not in unfittable]
        positive = positive_buffers(halves.server, names, activations)
        updated = updated_buffers(halves.server, activations).intersection(names)
        make_parameters(model, names, positive)
        halves = _cut(model, architecture, compute, variant)
        keep_positive(halves.server, halves.whole, positive)
        keep_updating(halves.server, updated)
    halves.client.unfrozen = True
    return halves


def _blank(architecture: Architecture, folder: Path, variant: Variant) -> tuple[nn.Module, set[str]]:
    """The model, and the names of the buffers that its layout leaves out."""
    if not (builder := BUILT_IN.get(architecture.name)):
        return unpack_layout(folder / LAYOUT)
    if variant != "same":
        builder = partial(builder, variant=variant, varied_layers=architecture.server_layers)
    return builder(channels=architecture.images.shape[0], classes=architecture.classes, width=architecture.width), set()


def _cut(model: nn.Module, architecture: Architecture, compute: Compute | None, variant: Variant) -> SplitModel:
    halves = split(
        compute.place(model) if compute else model, architecture.server_layers + EXTRA_LAYERS.get(variant, 0)
    )
    add_defences(halves, architecture.defences, architecture.images.shape)
    return halves


def add_defences(model: SplitModel, defences: Sequence[Defence], image_shape: tuple[int, ...]) -> None:
    for defence in defences:
        if defence.on_client and (layers := defence.layers(model.activation_shape(image_shape))):
            model.insert(defence.label, *layers)

"""What every party knows of the model, and the model that each builds from it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import model_validator
from torch import nn

from splitaudit_core.data.images.format import ImageFormat
from splitaudit_core.data.kinds import AnyModality
from splitaudit_core.data.modality import Modality
from splitaudit_core.defences import AnyDefence, Defence
from splitaudit_core.errors import InputError
from splitaudit_core.models.builtin.catalogue import BUILT_IN
from splitaudit_core.models.builtin.vgg import EXTRA_LAYERS, Variant
from splitaudit_core.models.copies import trial
from splitaudit_core.models.cutting.split import SplitModel, split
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
from splitaudit_core.settings import Settings
from splitaudit_core.tasks.base import Task
from splitaudit_core.tasks.classification import Classification

LAYOUT = "layout.pickle"


class Architecture(Settings):
    """What every party knows: the model's layout, its cut and its defences. A user's own layout is in a file."""

    name: str
    width: float
    server_layers: int
    classes: int
    modality: AnyModality
    defences: tuple[AnyDefence, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _from_images(cls, fields: Any) -> Any:
        """Folders from before there were other kinds of data have `images` in place of `modality`."""
        if not (isinstance(fields, dict) and "images" in fields):
            return fields
        others = {key: value for key, value in fields.items() if key != "images"}
        return others | {"modality": {"kind": "images", **fields["images"]}}

    @property
    def task(self) -> Task:
        return Classification(self.classes)

    @property
    def images(self) -> ImageFormat:
        """The modality, for code that works only on images."""
        if not isinstance(self.modality, ImageFormat):
            raise InputError(f"this code is written for images, and data.source holds {self.modality.noun}")
        return self.modality


def build_split(
    architecture: Architecture, folder: Path, compute: Compute | None = None, variant: Variant = "same"
) -> SplitModel:
    """The model of a party's folder, cut, with random weights. Without `compute` it stays on the CPU."""
    return _cut(_blank(architecture, folder, variant)[0], architecture, compute, variant)


def build_surrogate(architecture: Architecture, folder: Path, compute: Compute, variant: Variant) -> SplitModel:
    """An attacker's model, before it is fitted. The server's buffers that it does not know are parameters in it."""
    model, unknown = _blank(architecture, folder, variant)
    halves = _cut(model, architecture, compute, variant)
    if names := [name for name in own_buffers(halves.server) if name in unknown]:
        with trial(halves.client) as client:
            activations = client.eval()(architecture.modality.example().to(compute.device)).detach()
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
    if not (built_in := BUILT_IN.get(architecture.name)):
        return unpack_layout(folder / LAYOUT)
    varied = {} if variant == "same" else {"variant": variant, "varied_layers": architecture.server_layers}
    return built_in.build(architecture.modality.shape, architecture.classes, architecture.width, **varied), set()


def _cut(model: nn.Module, architecture: Architecture, compute: Compute | None, variant: Variant) -> SplitModel:
    halves = split(
        compute.place(model) if compute else model, architecture.server_layers + EXTRA_LAYERS.get(variant, 0)
    )
    add_defences(halves, architecture.defences, architecture.modality, architecture.classes)
    halves.cut_format(architecture.modality.shape)
    return halves


def add_defences(model: SplitModel, defences: Sequence[Defence], modality: Modality, classes: int) -> None:
    for defence in (each for each in defences if each.on_client):
        if (first := defence.input_layer(modality)) is not None:
            model.prepend(defence.label, first)
        if layers := defence.layers_for(model.cut_format(modality.shape).shape, modality):
            model.insert(defence.label, *layers)
    for defence in (each for each in defences if each.has_decoy):
        model.add_decoy(defence.decoy_for(model.cut_format(modality.shape).shape, modality, classes))

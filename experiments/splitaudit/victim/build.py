"""The model that a config names, checked against its data before anything starts."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import nn

from splitaudit.config.schema import Config
from splitaudit.evaluation.caveats import Caveat
from splitaudit.victim.behaviour import behaviour_of
from splitaudit.victim.checks import (
    check_cut,
    copies_in_a_run,
    count_outputs,
    passing_inputs,
    weigh_activations,
    weigh_weights,
)
from splitaudit.victim.known_values import known_values, restart, unknown_and_unfittable
from splitaudit.victim.own_model import OwnModel, own_model
from splitaudit.victim.public_weights import read_public_weights, weights_file
from splitaudit_core.data.modality import Modality
from splitaudit_core.data.reading.dataset import Dataset
from splitaudit_core.errors import InputError
from splitaudit_core.models.architecture import add_defences
from splitaudit_core.models.builtin.catalogue import BUILT_IN
from splitaudit_core.models.cutting.gradients import mark_frozen
from splitaudit_core.models.cutting.halves import ADDED, DECOY
from splitaudit_core.models.cutting.split import SplitModel, counted_layers, split
from splitaudit_core.models.layout import pack_layout
from splitaudit_core.models.named_devices import mark_named_devices
from splitaudit_core.models.weights.loading import load_weights, read_weights, without_wrappers
from splitaudit_core.runtime.files import Weights
from splitaudit_core.runtime.seeds import drawing_from, generator_for

DEFENCE_SEED = "check"  # The first weights of defences' layers are part of a run's identity, so this must stay.


@dataclass(frozen=True)
class Network:
    """A config's model before it is cut, with the weights that it was built with."""

    module: nn.Module
    own: OwnModel | None  # None for a built-in one.
    classes: int
    modality: Modality
    generator: torch.Generator  # It drew those weights, and draws any that replace them.

    def cut(self, server_layers: int) -> SplitModel:
        check_cut(halves := split(self.module, server_layers), self.module, self.modality, server_layers)
        return halves

    def last_cut(self) -> SplitModel:
        """The valid cut that leaves the server least."""
        for server_layers in range(1, counted_layers(self.module)):
            with suppress(InputError):
                return self.cut(server_layers)
        return self.cut(1)  # There is none, and this says why.


@dataclass(frozen=True)
class Victim:
    model: SplitModel
    network: nn.Module  # Before it was cut.
    classes: int
    modality: Modality
    layout: bytes | None  # For a user's own model,
    sources: list[bytes]  # and the code that built it.
    unfittable: list[str]  # Buffers on the server that attackers can neither know nor fit.

    @cached_property
    def behaviour(self) -> bytes:
        """Changes whenever the function that a user's own model computes does, given its weights."""
        return behaviour_of(self.network, self.modality.example()) if self.layout else b""

    def caveats(self) -> Iterator[Caveat]:
        if any(extra.name == "inputs" for extra in self.model.cut_format(self.modality.shape).extras):
            yield Caveat(
                text="the server's layers read the model's inputs, so at this cut clients send them as they are"
            )
        for name in self.unfittable:
            yield Caveat(
                text=f"attackers cannot fit the buffer {name}, as the model's forward pass gives it no gradient, and "
                "it may have been learned. If it is a constant, register it with persistent=False"
            )


def build_network(config: Config, dataset: Dataset, *, trained: bool = False, copies: int = 1) -> Network:
    """A `trained` model must have the data's own classes."""
    if not dataset.modality.std:  # Any normalisation will do for trying the model.
        dataset = replace(dataset, modality=dataset.modality.normalised_by(((0.0,), (1.0,))))
    generator, modality = generator_for(config.seed, "initial weights"), dataset.modality
    with drawing_from(generator):
        if built_in := BUILT_IN.get(config.model.name):
            if built_in.kind not in (None, modality.kind):
                held = "a table" if modality.kind == "table" else modality.kind
                raise InputError(
                    f"model.name: {config.model.name} takes {built_in.kind}, and data.source holds {held}: use mlp"
                )
            build = partial(built_in.build, modality.shape, dataset.classes, config.model.width)
            with torch.device("meta"):
                weigh_weights(build(), config, copies)
            module = build()
            return Network(module, None, count_outputs(module, dataset, trained=trained), modality, generator)
        own = own_model(config.model, inputs=math.prod(modality.shape), classes=dataset.classes)
        if counted_layers(own.network) < 2:
            split(own.network, config.model.server_layers)  # It says why there is no cut.
        weigh_weights(own.network, config, copies)
        with passing_inputs(modality):
            mark_named_devices(own.network, modality.example())
        classes = count_outputs(own.network, dataset, trained=trained)
        mark_frozen(own.network, modality.example())
        return Network(own.network, own, classes, modality, generator)


def build_victim(config: Config, dataset: Dataset) -> Victim:
    trained, modality = config.plan.pretrained or bool(config.model.weights), dataset.modality
    network = build_network(config, dataset, trained=trained, copies=copies_in_a_run(config))
    with drawing_from(network.generator):
        weigh_activations(network.module, config, dataset)
        halves, weights = network.cut(config.model.server_layers), given_weights(config, network.module)
        layout, sources, unfittable = None, [], []
        if own := network.own:
            known = known_values(own, config.model, weights, modality.example())
            layout, sources = pack_layout(own.network, own.modules, known), own.sources
            unfittable = unknown_and_unfittable(halves, known, modality.example())
            if config.training.mode == "scratch":
                restart(own)
    with drawing_from(generator_for(DEFENCE_SEED)):
        halves.whole.eval()
        add_defences(halves, config.defence, modality, network.classes)
    load_given(halves, weights, config)
    return Victim(halves, network.module, network.classes, modality, layout, sources, unfittable)


def given_weights(config: Config, model: nn.Module) -> Weights:
    """Those in `model.weights` or `model.start_from`, if any."""
    path = config.model.weights or config.model.start_from
    return without_wrappers(read_weights(weights_file(path, "model.start_from")), model) if path else {}


def load_given(model: SplitModel, weights: Weights, config: Config) -> None:
    if path := config.model.weights or config.model.start_from:
        if config.starts_from_public:
            weights = model.whole.state_dict() | read_public_weights(path, model)
        elif not config.plan.pretrained:
            weights = _as_a_start(model, weights, new_head=not config.model.weights)
        load_weights(model.whole, weights, path)


def _as_a_start(model: SplitModel, weights: Weights, *, new_head: bool) -> Weights:
    """Training will follow, so defences' layers may be new, and so may the last layer for another set of classes."""
    own = model.whole.state_dict()
    kept = {name: value for name, value in weights.items() if name in own or not name.startswith(ADDED)}
    fresh = [name for name in own if name.startswith(ADDED) and name not in weights]
    head = [name for name, value in model.server.named_parameters() if value.dim() > 1 and not name.startswith(ADDED)]
    if new_head and head and head[-1] in kept and kept[head[-1]].shape != own[head[-1]].shape:
        fresh += [name for name in own if name.rpartition(".")[0] == head[-1].rpartition(".")[0]]
        fresh += [name for name in own if name.startswith(f"{DECOY}.")]
    return kept | {name: own[name] for name in fresh}

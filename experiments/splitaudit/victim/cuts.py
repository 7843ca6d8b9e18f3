"""What each cut of a model costs its two sides."""

import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from pydantic import BaseModel
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from splitaudit.config.inputs import Inputs
from splitaudit.config.schema import Config
from splitaudit.victim.build import DEFENCE_SEED, build_network
from splitaudit.victim.checks import check_gradient
from splitaudit.victim.resolve import resolve_model
from splitaudit_core.defences import Defence
from splitaudit_core.errors import InputError
from splitaudit_core.models.architecture import add_defences
from splitaudit_core.models.cutting.split import SplitModel, counted_layers, split
from splitaudit_core.runtime.seeds import drawing_from, generator_for
from splitaudit_core.tasks.base import Task
from splitaudit_core.tasks.classification import Classification

ROWS = 2  # The fewest that every model can take.


class Cut(BaseModel):
    server_layers: int
    server_starts_at: str
    activation: tuple[int, ...]
    step_bytes: int  # One client's activations and their gradient, in float32.
    client_parameters: int
    server_parameters: int
    client_macs: int  # Multiply-adds in one input's forward pass.
    server_macs: int

    @property
    def client_share(self) -> float:
        return self.client_macs / max(1, self.client_macs + self.server_macs)


class ModelCuts:
    """A config's model, built once and cut anywhere."""

    def __init__(self, config: Config, inputs: Inputs) -> None:
        config, _ = resolve_model(config, inputs)
        dataset = inputs.dataset(config)
        network = build_network(config, dataset, trained=config.plan.pretrained)
        network.last_cut()  # A model with no valid cut is refused, with the reason.
        self.network = network.module.requires_grad_()  # Else attention takes a fused path, whose work is not counted.
        self._classes = network.classes
        self.task: Task = Classification(network.classes)
        self.modality, self._batch_size = network.modality, config.training.batch_size
        self._measured: dict[tuple[int, str], Cut] = {}

    def halves(self, server_layers: int, defences: Sequence[Defence] = ()) -> SplitModel:
        model = split(self.network, server_layers)
        if model.client.stops_gradient:
            activations = torch.randn(ROWS, *model.activation_shape(self.modality.shape))
            check_gradient(model, self.network, activations, server_layers)
        with drawing_from(generator_for(DEFENCE_SEED)):
            add_defences(model, defences, self.modality, self._classes)
        model.whole.eval()
        return model

    def cuts(self, defences: Sequence[Defence] = ()) -> list[Cut]:
        found = []
        for server_layers in range(1, counted_layers(self.network)):
            # Weights that are used on both sides rule a cut out, as does a stopped gradient.
            with suppress(InputError):
                found.append(self.measure(server_layers, defences))
        return found

    def measure(self, server_layers: int, defences: Sequence[Defence] = ()) -> Cut:
        if (key := (server_layers, repr(list(defences)))) not in self._measured:
            self._measured[key] = self._measure(server_layers, defences)
        return self._measured[key]

    def _measure(self, server_layers: int, defences: Sequence[Defence]) -> Cut:
        model = self.halves(server_layers, defences)
        with FlopCounterMode(display=False) as counter:
            activations = model.client(self.modality.example())
            client_flops = counter.get_total_flops()
            model.server(activations.clone())
        return Cut(
            server_layers=server_layers,
            server_starts_at=model.server.members[0],
            activation=activations.shape[1:],
            step_bytes=2 * 4 * self._batch_size * math.prod(activations.shape[1:]),
            client_parameters=_parameters(model.client),
            server_parameters=_parameters(model.server),
            client_macs=client_flops // (2 * ROWS),
            server_macs=(counter.get_total_flops() - client_flops) // (2 * ROWS),
        )


def _parameters(half: nn.Module) -> int:
    return sum(parameter.numel() for parameter in half.parameters())

"""What each cut of a model costs its two sides."""

import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from pydantic import BaseModel
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from splitaudit.config import Config
from splitaudit.inputs import Inputs
from splitaudit.victim import build_victim
from splitaudit_core.defences import Defence
from splitaudit_core.errors import InputError
from splitaudit_core.models.architecture import add_defences
from splitaudit_core.models.split import SplitModel, counted_layers, split


class Cut(BaseModel):
    server_layers: int
    server_starts_at: str
    activation: tuple[int, ...]
    step_bytes: int  # One client's activations and their gradient, in float32.
    client_parameters: int
    server_parameters: int
    client_macs: int  # Multiply-adds in one image's forward pass.
    server_macs: int

    @property
    def client_share(self) -> float:
        return self.client_macs / max(1, self.client_macs + self.server_macs)


class Cutter:
    """A config's model, built once and cut anywhere."""

    def __init__(self, config: Config, inputs: Inputs) -> None:
        dataset = inputs.dataset(config)
        model = config.model.model_copy(update={"server_layers": 1, "weights": None, "start_from": None})
        self._network = build_victim(config.model_copy(update={"model": model, "defence": ()}), dataset).network
        self._network.requires_grad_()  # Else attention takes a fused path, whose work is not counted.
        self.image_shape, self._batch_size = dataset.shape, config.training.batch_size

    def halves(self, server_layers: int, defences: Sequence[Defence] = ()) -> SplitModel:
        add_defences(model := split(self._network, server_layers), defences, self.image_shape)
        model.whole.eval()
        return model

    def cuts(self, defences: Sequence[Defence] = ()) -> list[Cut]:
        found = []
        for server_layers in range(1, counted_layers(self._network)):
            with suppress(InputError):  # Weights that are used on both sides rule a cut out.
                found.append(self.measure(server_layers, defences))
        return found

    def measure(self, server_layers: int, defences: Sequence[Defence] = ()) -> Cut:
        model = self.halves(server_layers, defences)
        with FlopCounterMode(display=False) as counter:
            activations = model.client(torch.zeros(1, *self.image_shape))
            client_flops = counter.get_total_flops()
            model.server(activations.clone())
        return Cut(
            server_layers=server_layers,
            server_starts_at=model.server.members[0],
            activation=activations.shape[1:],
            step_bytes=2 * 4 * self._batch_size * math.prod(activations.shape),
            client_parameters=_parameters(model.client),
            server_parameters=_parameters(model.server),
            client_macs=client_flops // 2,
            server_macs=(counter.get_total_flops() - client_flops) // 2,
        )


def _parameters(half: nn.Module) -> int:
    return sum(parameter.numel() for parameter in half.parameters())

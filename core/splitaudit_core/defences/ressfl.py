"""ResSFL's two parts, and the baseline that also needs a decoder of the client's own."""

from collections.abc import Callable
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from splitaudit_core.data.modality import Modality
from splitaudit_core.defences.base import Defence, Layers
from splitaudit_core.defences.parts import ClientPart, ClientSetup
from splitaudit_core.errors import InputError
from splitaudit_core.runtime.files import Weights
from splitaudit_core.settings import BatchSize, Count, Index, Level, Positive, Share

PROXY_RATE = 3e-3


class Bottleneck(Defence):
    """The client narrows its activations to `channels`, and the server widens them again."""

    name: Literal["bottleneck"] = "bottleneck"
    channels: Count = 8
    stride: Count = Field(1, le=2)

    def layers_for(self, shape: tuple[int, ...], modality: Modality) -> Layers:
        return _bottleneck(self.name, shape, modality.spatial_axes(shape), self.channels, self.stride)


class ProxyDefence(Defence):
    """Each client trains a decoder of its own, as a proxy for the server's."""

    decoder: Level = "L0"
    decoder_every: Count = 1
    warm_up_steps: Index = 100


class Ressfl(ProxyDefence):
    """A bottleneck, and a penalty for any similarity above `threshold` between the data and the proxy's copy of it."""

    name: Literal["ressfl"] = "ressfl"
    channels: Index = 8
    stride: Count = Field(1, le=2)
    strength: Positive = 0.3
    threshold: Share = 0.5
    rows: BatchSize | None = None  # Of each batch, for the proxy. With few, a large one is affordable.

    def layers_for(self, shape: tuple[int, ...], modality: Modality) -> Layers | None:
        if not self.channels:
            return None
        return _bottleneck(self.name, shape, modality.spatial_axes(shape), self.channels, self.stride)

    def client_part(self, setup: ClientSetup) -> ClientPart | None:
        return ProxyDecoder(self, setup, self._penalise, self.rows) if setup.learns else None

    def _penalise(self, similarity: Callable[[Tensor], Tensor], activations: Tensor) -> tuple[Tensor, Tensor]:
        return activations, self.strength * (similarity(activations) - self.threshold).relu()


class AdversarialNoise(ProxyDefence):
    """A signed step on the activations, against the similarity of the proxy's copy of the data."""

    name: Literal["adversarial-noise"] = "adversarial-noise"
    step: Positive = 0.08

    def client_part(self, setup: ClientSetup) -> ClientPart:
        return ProxyDecoder(self, setup, self._perturb)

    def _perturb(self, similarity: Callable[[Tensor], Tensor], activations: Tensor) -> tuple[Tensor, None]:
        copy = activations.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(similarity(copy), copy)
        return activations - self.step * gradient.sign(), None


class ProxyDecoder(ClientPart):
    def __init__(
        self,
        settings: ProxyDefence,
        setup: ClientSetup,
        counter: Callable[[Callable[[Tensor], Tensor], Tensor], tuple[Tensor, Tensor | None]],
        rows: int | None = None,
    ) -> None:
        """`counter` gets the decoder's success as a function of the activations, and acts against it."""
        self._settings, self._setup, self._counter = settings, setup, counter
        self._rows = slice(rows)
        self._decoder = setup.compute.place(setup.modality.decoder(settings.decoder, setup.activation_shape))
        self._optimiser = torch.optim.Adam(self._decoder.parameters(), PROXY_RATE, fused=True)
        for weight in self._decoder.parameters():  # Made now, so that a checkpoint can be loaded in place.
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self._optimiser.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}

    def warm_up(self, batch: Callable[[int], Tensor]) -> None:
        for step in range(self._settings.warm_up_steps):
            inputs = batch(step)
            with torch.no_grad(), self._setup.compute.fast():
                activations = self._setup.half(inputs)
            with torch.enable_grad():
                self._learn(activations, self._setup.modality.to_values(inputs))

    def protect(self, values: Tensor, activations: Tensor, step: int) -> tuple[Tensor, Tensor | None]:
        if step % self._settings.decoder_every == 0:
            self._learn(activations, values)
        return self._counter(lambda sent: self._similarity(sent, values), activations)

    def state(self) -> Weights:
        moments = {
            f"{name}/{key}": value
            for name, weight in self._decoder.named_parameters()
            for key, value in self._optimiser.state[weight].items()
        }
        return self._decoder.state_dict() | moments

    def load(self, state: Weights) -> None:
        for name, value in self.state().items():
            value.copy_(state[name])

    def _learn(self, activations: Tensor, values: Tensor) -> None:
        (-self._similarity(activations.detach(), values)).backward()
        self._optimiser.step()
        self._optimiser.zero_grad()

    def _similarity(self, activations: Tensor, values: Tensor) -> Tensor:
        return self._setup.modality.similarity(self._decoder(activations[self._rows]), values[self._rows]).mean()


def _bottleneck(name: str, shape: tuple[int, ...], axes: int, channels: int, stride: int) -> Layers:
    if not axes:
        if stride > 1:
            raise InputError(f"defence.{name}.stride needs feature maps at the cut, which has activations of {shape}")
        return nn.Linear(shape[-1], channels), nn.Linear(channels, shape[-1])
    convolution, transposed = getattr(nn, f"Conv{axes}d"), getattr(nn, f"ConvTranspose{axes}d")
    narrow = convolution(shape[0], channels, 3, stride, padding=1)
    if stride == 1:
        return narrow, convolution(channels, shape[0], 3, padding=1)
    rest = tuple(1 - side % 2 for side in shape[1:])
    return narrow, transposed(channels, shape[0], 3, stride, padding=1, output_padding=rest)

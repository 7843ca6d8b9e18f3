"""The client-side defences at work on a batch. A curious server runs them too, to train on what clients really send."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from splitaudit_core.data.images.pixels import denormalise
from splitaudit_core.data.images.similarity import ssim
from splitaudit_core.defences.ressfl import AdversarialNoise, Ressfl, RivalDefence
from splitaudit_core.inversion.decoders import Decoder
from splitaudit_core.models.architecture import Architecture
from splitaudit_core.runtime.compute import Compute
from splitaudit_core.runtime.files import Weights

RIVAL_RATE = 3e-3


class ClientDefences:
    def __init__(
        self, architecture: Architecture, client: nn.Module, shape: tuple[int, ...], compute: Compute, *, learns: bool
    ) -> None:
        """`shape` is that of one activation. Penalties are left out unless the client half `learns`."""
        self._format, self._client, self._compute = architecture.images, client, compute
        self._defences = [each for each in architecture.defences if each.on_client and learns]
        self._rivals = [
            ProxyDecoder(each, compute.place(Decoder(each.decoder, shape, self._format.shape)))
            for each in architecture.defences
            if isinstance(each, AdversarialNoise) or (isinstance(each, Ressfl) and learns)
        ]

    def warm_up(self, batch: Callable[[int], Tensor]) -> None:
        """Give each rival its first steps, on the model inputs that `batch` makes for a step's number."""
        for rival in self._rivals:
            for step in range(rival.settings.warm_up_steps):
                inputs = batch(step)
                with torch.no_grad(), self._compute.fast():
                    activations = self._client(inputs)
                with torch.enable_grad():
                    rival.learn(activations, denormalise(inputs, self._format))

    def protect(self, inputs: Tensor, activations: Tensor, step: int) -> tuple[Tensor, list[Tensor]]:
        """The activations to send, and the terms to add to the loss."""
        if not (self._defences or self._rivals):
            return activations, []
        pixels = denormalise(inputs, self._format)
        penalties = [each.penalty(self._client, pixels, activations) for each in self._defences]
        for rival in self._rivals:
            if step % rival.settings.decoder_every == 0:
                rival.learn(activations, pixels)
            if isinstance(settings := rival.settings, Ressfl):
                penalties.append(
                    settings.strength * (rival.similarity(activations, pixels) - settings.threshold).relu()
                )
            elif isinstance(settings, AdversarialNoise):
                copy = activations.detach().requires_grad_()
                (vjp,) = torch.autograd.grad(rival.similarity(copy, pixels), copy)
                activations = activations - settings.step * vjp.sign()
        return activations, [penalty for penalty in penalties if penalty is not None and penalty.requires_grad]

    def state(self) -> Weights:
        return {f"{rival.settings.name}/{name}": value for rival in self._rivals for name, value in rival.state()}

    def load(self, state: Weights) -> None:
        for name, value in self.state().items():
            value.copy_(state[name])


class ProxyDecoder:
    def __init__(self, settings: RivalDefence, decoder: Decoder) -> None:
        self.settings, self._decoder = settings, decoder
        self._optimiser = torch.optim.Adam(decoder.parameters(), RIVAL_RATE, fused=True)
        for weight in decoder.parameters():  # Made now, so that a checkpoint can be loaded in place.
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self._optimiser.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}

    def learn(self, activations: Tensor, pixels: Tensor) -> None:
        (-self.similarity(activations.detach(), pixels)).backward()
        self._optimiser.step()
        self._optimiser.zero_grad()

    def similarity(self, activations: Tensor, pixels: Tensor) -> Tensor:
        return ssim(self._decoder(activations), pixels).mean()

    def state(self) -> Iterable[tuple[str, Tensor]]:
        yield from self._decoder.state_dict().items()
        for name, weight in self._decoder.named_parameters():
            yield from ((f"{name}/{key}", value) for key, value in self._optimiser.state[weight].items())

"""ResSFL's two parts, and the baseline that also needs a decoder of the client's own."""

from typing import ClassVar, Literal

from pydantic import Field
from torch import nn

from splitaudit_core.defences.base import Defence
from splitaudit_core.errors import InputError
from splitaudit_core.inversion.decoders import Level
from splitaudit_core.settings import Count, Index, Positive, Share


class Bottleneck(Defence):
    """The client narrows its activations to `channels`, and the server widens them again."""

    name: Literal["bottleneck"] = "bottleneck"
    channels: Count = 8
    stride: Count = Field(1, le=2)

    def layers(self, shape: tuple[int, ...]) -> tuple[nn.Module, nn.Module]:
        return _bottleneck(self.name, shape, self.channels, self.stride)


class RivalDefence(Defence):
    """Each client trains a decoder of its own, its rival, to invert its activations."""

    on_client: ClassVar[bool] = True

    decoder: Level = "L0"
    decoder_every: Count = 1
    warm_up_steps: Index = 100


class Ressfl(RivalDefence):
    """A bottleneck, and a penalty for any SSIM above `threshold` between the images and the rival's reconstructions."""

    name: Literal["ressfl"] = "ressfl"
    channels: Index = 8
    stride: Count = Field(1, le=2)
    strength: Positive = 0.3
    threshold: Share = 0.5

    def layers(self, shape: tuple[int, ...]) -> tuple[nn.Module, nn.Module] | None:
        return _bottleneck(self.name, shape, self.channels, self.stride) if self.channels else None


class AdversarialNoise(RivalDefence):
    """A signed step on the activations, against the SSIM of the rival's reconstructions."""

    name: Literal["adversarial-noise"] = "adversarial-noise"
    step: Positive = 0.08


def _bottleneck(name: str, shape: tuple[int, ...], channels: int, stride: int) -> tuple[nn.Module, nn.Module]:
    if len(shape) != 3:
        if stride > 1:
            raise InputError(f"defence.{name}.stride needs feature maps at the cut, which has activations of {shape}")
        return nn.Linear(shape[-1], channels), nn.Linear(channels, shape[-1])
    narrow = nn.Conv2d(shape[0], channels, 3, stride, padding=1)
    if stride == 1:
        return narrow, nn.Conv2d(channels, shape[0], 3, padding=1)
    rest = (1 - shape[1] % 2, 1 - shape[2] % 2)
    return narrow, nn.ConvTranspose2d(channels, shape[0], 3, stride, padding=1, output_padding=rest)

"""Signals as a modality. They keep the layout of their array, which is the one that a user's own model expects."""

from typing import ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from splitaudit_core.data.column_errors import ColumnError
from splitaudit_core.data.dense_decoder import DenseDecoder
from splitaudit_core.data.signals.decoder import SignalDecoder
from splitaudit_core.data.signals.layout import channels_first, in_layout
from splitaudit_core.data.signals.synthesis import random_signals, shifted
from splitaudit_core.data.standardised import AS_THEY_ARE, Standardised, measured
from splitaudit_core.data.stored import Stored
from splitaudit_core.runtime.devices import CPU
from splitaudit_core.settings import Augmentation, Level

SHIFT, JITTER = 1 / 8, 0.3
ROUGHNESS = 0.1  # Standard deviations are many times the steps between neighbouring pixels.


class SignalFormat(Standardised):
    noun: ClassVar[str] = "signals"
    shape_advice: ClassVar[str] = (
        "They reach the model as they lie in their file. Grey images must be saved before normalisation"
    )
    inverted_rows: ClassVar[int] = 512
    augmentations: ClassVar[tuple[Augmentation, ...]] = ("crop",)
    trained_default: ClassVar[str] = AS_THEY_ARE

    kind: Literal["signals"] = "signals"

    @classmethod
    def of(cls, train: Tensor) -> Self:
        samples = channels_first(train).mT.flatten(0, 1)
        return cls.model_validate({"shape": train.shape[1:], **measured(samples)})

    @property
    def length(self) -> int:
        return max(self.shape)

    def _broadcast(self, statistic: Tensor, neutral: float) -> Tensor:
        return in_layout(statistic.view(1, -1, 1), self.shape)

    def prepare(self, data: Stored) -> Tensor:
        assert isinstance(data, Tensor)
        mean, std = (self._broadcast(each, 0) for each in torch.tensor((self.mean, self.std), device=data.device))
        return (data - mean) / std

    def augmented(self, data: Stored, generator: torch.Generator) -> Tensor:
        inputs = self.prepare(data)
        return in_layout(shifted(channels_first(inputs), SHIFT, generator), self.shape) if self.augment else inputs

    def spatial_axes(self, activation_shape: tuple[int, ...]) -> int:
        # A recurrent layer or a transformer keeps time first, and its length as it was.
        if len(activation_shape) == 2 and not activation_shape[0] == self.length != activation_shape[1]:
            return 1
        return super().spatial_axes(activation_shape)

    def synthetic(self, rows: int, generator: torch.Generator, device: torch.device = CPU) -> Tensor:
        centre, spread = torch.tensor((self.centre, self.spread))[..., None]
        signals = centre + spread * random_signals(rows, self.channels, self.length, generator)
        return in_layout(signals, self.shape).to(device)

    def varied(self, inputs: Tensor, data: Stored, generator: torch.Generator) -> Tensor:
        rows, device = len(inputs), inputs.device
        others = self.prepare(data[torch.randint(len(data), (rows,), generator=generator)])
        share, jitter = torch.rand(2, rows, 1, 1, generator=generator)
        mixed = channels_first(inputs).lerp(channels_first(others), share.to(device))
        noise = JITTER * jitter * random_signals(rows, self.channels, self.length, generator)
        return self.perturbed(in_layout(mixed, self.shape), in_layout(noise, self.shape).to(device))

    def roughness(self, values: Tensor) -> Tensor:
        return ROUGHNESS * channels_first(values).diff().abs().sum() / values.numel()

    def decoder(self, level: Level, activation_shape: tuple[int, ...]) -> nn.Module:
        if len(activation_shape) == 2:
            return SignalDecoder(
                level, activation_shape, self.shape, time_first=not self.spatial_axes(activation_shape)
            )
        return DenseDecoder(level, activation_shape, self.shape, self.squashed)

    def column_errors(self, rebuilt: Tensor, originals: Tensor, mean: Tensor) -> list[ColumnError]:
        channels = (channels_first(each).unbind(1) for each in (rebuilt, originals, mean[None]))
        return [
            ColumnError.of_numbers(f"channel {place}", *channel)
            for place, channel in enumerate(zip(*channels, self.spread, strict=True), start=1)
        ]

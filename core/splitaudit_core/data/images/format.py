"""Images as a modality. Their values are pixels in [0, 1], and their inputs are in standard form already."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from splitaudit_core.data.images.decoder import Decoder
from splitaudit_core.data.images.pixels import augment, conform, denormalise, normalise, unit_range
from splitaudit_core.data.images.reading.files import ImageFiles
from splitaudit_core.data.images.scenes import Painter, random_scenes
from splitaudit_core.data.images.shapes import random_shapes
from splitaudit_core.data.images.similarity import mse, psnr, ssim
from splitaudit_core.data.modality import OWN_STATISTICS, Modality, Statistics
from splitaudit_core.data.stored import Stored, batches_of, require_room
from splitaudit_core.errors import InputError
from splitaudit_core.runtime.devices import CPU
from splitaudit_core.settings import Augmentation, Level

USUAL: dict[str, Statistics] = {
    "pixels from 0 to 1": ((0.0,), (1.0,)),
    "pixels from -1 to 1": ((0.5,), (0.5,)),
    "ImageNet's statistics": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "CIFAR-10's statistics": ((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)),
    "CIFAR-10's commonly quoted statistics": ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)),
    "CIFAR-100's statistics": ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    "CLIP's statistics": ((0.4815, 0.4578, 0.4082), (0.2686, 0.2613, 0.2758)),
    "MNIST's statistics": ((0.1307,), (0.3081,)),
    "pixels from 0 to 255": ((0.0,), (1 / 255,)),
}


class ImageFormat(Modality):
    noun: ClassVar[str] = "images"
    shape_advice: ClassVar[str] = (
        'data.size and data.channels change their shape. If they are not images, set data.kind = "signals"'
    )
    inverted_rows: ClassVar[int] = 128  # Each has thousands of pixels.
    augmentations: ClassVar[tuple[Augmentation, ...]] = ("crop", "flip", "rotate")

    kind: Literal["images"] = "images"
    shape: tuple[int, int, int]  # channels, height, width

    @property
    def channels(self) -> int:
        return self.shape[0]

    def normalised_by(self, statistics: Statistics) -> Self:
        for key, values in zip(("mean", "std"), statistics, strict=True):
            if outside := [value for value in values if not 0 <= value <= 1]:
                raise InputError(f"data.{key} has {outside[0]:g}, but it is for pixels from 0 to 1: divide it by 255")
        return super().normalised_by(statistics)

    def normalisations(self, train: Stored) -> dict[str, Statistics]:
        moments, count = torch.zeros(2, self.channels, dtype=torch.float64), 0
        for values in self.sampled_values(train):
            count += len(values)
            moments += torch.stack([values.mean((2, 3)), values.square().mean((2, 3))]).double().sum(1)
        mean, square = moments / count
        std = (square - mean**2).clamp(min=0).sqrt()
        # Rounded, so that the number of threads that summed them leaves no trace.
        mean, std = mean.round(decimals=4), torch.where(std < 1e-3, 1, std).round(decimals=4)
        usual = {name: each for name, each in USUAL.items() if len(each[0]) in (1, self.channels)}
        return {OWN_STATISTICS: (tuple(mean.tolist()), tuple(std.tolist())), **usual}

    def prepare(self, data: Stored) -> Tensor:
        return normalise(data, self)

    def augmented(self, data: Stored, generator: torch.Generator) -> Tensor:
        return augment(data, self, generator)

    def conformed(self, data: Stored) -> Stored:
        if isinstance(data, ImageFiles):  # They are scaled as they are read.
            return replace(data, image_shape=self.shape)
        if data.shape[1:] != self.shape:
            require_room((len(data), *self.shape), data.element_size())
        return conform(data, self.shape)

    def to_standard(self, inputs: Tensor) -> Tensor:
        return inputs

    def from_standard(self, standard: Tensor) -> Tensor:
        return standard

    def synthetic(self, rows: int, generator: torch.Generator, device: torch.device = CPU) -> Tensor:
        return random_shapes(rows, self.shape, generator, device)

    def realistic(self, rows: int, generator: torch.Generator, device: torch.device = CPU) -> Tensor:
        return random_scenes(rows, self.shape, generator, device)

    def varied(self, inputs: Tensor, data: Stored, generator: torch.Generator) -> Tensor:
        painter = Painter(len(inputs), self.shape, generator, inputs.device)
        others = self.prepare(data[torch.randint(len(data), (len(inputs),), generator=generator)])
        share = painter.reframe(painter.silhouette()).clamp(0, 1) * painter.uniform()
        mixed = painter.reframe(inputs).lerp(painter.reframe(others), share)
        return mixed * (0.15 * painter.normal()).exp() + 0.3 * painter.colour()

    def perturbed(self, inputs: Tensor, step: Tensor) -> Tensor:
        black, white = self.from_values(torch.tensor([0.0, 1.0], device=inputs.device).view(2, 1, 1, 1))
        return (inputs + step).clamp(black, white)

    def to_values(self, inputs: Tensor) -> Tensor:
        return denormalise(inputs, self)

    def from_values(self, values: Tensor) -> Tensor:
        return normalise(values, self)

    def sampled_values(self, data: Stored) -> Iterator[Tensor]:
        return map(unit_range, batches_of(data))

    def neutral_values(self) -> Tensor:
        return torch.tensor(self.mean).view(-1, 1, 1)

    def constrained(self, values: Tensor) -> Tensor:
        return values.clamp(0, 1)

    def roughness(self, values: Tensor) -> Tensor | float:
        return sum(values.diff(dim=axis).abs().sum() for axis in (2, 3)) / values.numel()

    def decoder(self, level: Level, activation_shape: tuple[int, ...]) -> nn.Module:
        return Decoder(level, activation_shape, self.shape)

    def similarity(self, rebuilt: Tensor, originals: Tensor) -> Tensor:
        return ssim(rebuilt, originals)

    def errors(self, rebuilt: Tensor, originals: Tensor) -> dict[str, float]:
        return {metric.__name__: float(metric(rebuilt, originals).mean()) for metric in (mse, psnr, ssim)}

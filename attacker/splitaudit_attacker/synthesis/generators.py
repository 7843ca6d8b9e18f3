"""The conditional generator of GAN-ME and its relatives."""

import math

import torch
from torch import Tensor, nn

from splitaudit_attacker.workbench import Workbench
from splitaudit_core.data.modality import Modality


class ConditionalGenerator(nn.Module):
    """Noise and a label in, a model's input out."""

    def __init__(self, classes: int, modality: Modality, width: float) -> None:
        super().__init__()
        wide, narrow = max(16, round(256 * width)), max(8, round(128 * width))
        self.noise_size, self._modality = 2 * wide, modality
        self.embedding = nn.Embedding(classes, self.noise_size)
        shape, inputs = modality.shape, 2 * self.noise_size
        self.layers = _image_layers(inputs, shape, wide, narrow) if len(shape) == 3 else _dense_layers(inputs, shape)

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        outputs = self.layers(torch.cat([noise, self.embedding(labels)], dim=1)).contiguous()
        return self._modality.from_standard(self._modality.squashed(outputs))

    def noise(self, rows: int, generator: torch.Generator) -> Tensor:
        return torch.randn(rows, self.noise_size, generator=generator).to(self.embedding.weight.device)

    def sample(self, labels: Tensor, generator: torch.Generator) -> Tensor:
        return self(self.noise(len(labels), generator), labels)


def build_generator(bench: Workbench, width: float) -> ConditionalGenerator:
    architecture = bench.architecture
    return bench.compute.place(ConditionalGenerator(architecture.classes, bench.modality, width * architecture.width))


def _image_layers(inputs: int, shape: tuple[int, ...], wide: int, narrow: int) -> nn.Module:
    """The paper's Figure 10."""
    channels, height, breadth = shape
    seed_size = (-(-height // 4), -(-breadth // 4))
    return nn.Sequential(
        nn.Linear(inputs, wide * seed_size[0] * seed_size[1]),
        nn.Unflatten(1, (wide, *seed_size)),
        nn.BatchNorm2d(wide),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(wide, wide, 3, padding=1),
        nn.BatchNorm2d(wide),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Upsample((height, breadth)),
        nn.Conv2d(wide, narrow, 3, padding=1),
        nn.BatchNorm2d(narrow),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Conv2d(narrow, channels, 3, padding=1),
        nn.Tanh(),
        nn.BatchNorm2d(channels, affine=False),
    )


def _dense_layers(inputs: int, shape: tuple[int, ...]) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, inputs),
        nn.BatchNorm1d(inputs),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Linear(inputs, math.prod(shape)),
        nn.Tanh(),
        nn.BatchNorm1d(math.prod(shape), affine=False),
        nn.Unflatten(1, shape),
    )

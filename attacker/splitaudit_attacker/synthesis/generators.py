"""The conditional image generator of GAN-ME and its relatives."""

import torch
from torch import Tensor, nn

from splitaudit_attacker.workbench import Workbench


class ConditionalGenerator(nn.Module):
    """The paper's Figure 10 at `width` 1: noise and a label in, a normalised image out."""

    def __init__(self, classes: int, shape: tuple[int, int, int], width: float) -> None:
        super().__init__()
        channels, height, breadth = shape
        wide, narrow = max(16, round(256 * width)), max(8, round(128 * width))
        self.noise_size = 2 * wide
        seed_size = (-(-height // 4), -(-breadth // 4))
        self.embedding = nn.Embedding(classes, self.noise_size)
        self.layers = nn.Sequential(
            nn.Linear(2 * self.noise_size, wide * seed_size[0] * seed_size[1]),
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

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        return self.layers(torch.cat([noise, self.embedding(labels)], dim=1)).contiguous()

    def noise(self, rows: int, generator: torch.Generator) -> Tensor:
        return torch.randn(rows, self.noise_size, generator=generator).to(self.embedding.weight.device)

    def sample(self, labels: Tensor, generator: torch.Generator) -> Tensor:
        return self(self.noise(len(labels), generator), labels)


def build_generator(bench: Workbench, width: float) -> ConditionalGenerator:
    architecture = bench.architecture
    generator = ConditionalGenerator(architecture.classes, architecture.images.shape, width * architecture.width)
    return bench.compute.place(generator)

"""What `probe` and `adaptive` ask about: activations as like the victim's own as the attacker can make them."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor

from splitaudit_attacker.fitting.survey import normalised_by_batch
from splitaudit_attacker.synthesis.statistics import match_statistics
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.data.images.pixels import Pixels, normalise
from splitaudit_core.data.images.scenes import Painter, random_scenes

# Synthesis pays when images are few, so it gets a fixed effort: 20 steps on 100 images of CIFAR's size.
SYNTHESIS_EFFORT = 20 * 100 * 3 * 32 * 32
MAX_SYNTHESIS_STEPS = 30
MIN_NORMALISED_ROWS = 16


class InputSource:
    def __init__(self, bench: Workbench, images: int, synthesis_steps: int | None) -> None:
        """`images` is how many will be drawn in all."""
        self._bench, self._format = bench, bench.architecture.images
        affordable = min(MAX_SYNTHESIS_STEPS, SYNTHESIS_EFFORT // (images * math.prod(self._format.shape)))
        self._synthesis_steps = affordable if synthesis_steps is None else synthesis_steps
        self._pixels, self._drawn = bench.own_images(), 0

    def activations(self, rows: int) -> Tensor:
        return self.encode(self.inputs(rows))

    @torch.no_grad()
    def inputs(self, rows: int) -> Tensor:
        return self._scenes(rows) if self._pixels is None else self._own(self._pixels, rows)

    @torch.no_grad()
    def encode(self, inputs: Tensor) -> Tensor:
        oracle, rows = self._bench.oracle, len(inputs)
        # That gives any images the moments of real ones, and a learning server gets such activations from everyone.
        by_batch = rows > 1 if oracle.live else self._pixels is None and rows >= MIN_NORMALISED_ROWS
        with normalised_by_batch(oracle.client_model) if by_batch else nullcontext():
            return oracle.encode(inputs.contiguous())

    def _scenes(self, rows: int) -> Tensor:
        scenes = random_scenes(rows, self._format.shape, self._bench.generator).to(self._bench.compute.device)
        return match_statistics(self._bench.oracle, scenes, self._synthesis_steps)

    def _own(self, pixels: Pixels, rows: int) -> Tensor:
        """Each image as it is, and once all have been used, new ones made from pairs."""
        numbers = torch.arange(self._drawn, self._drawn + rows, device=pixels.device)
        self._drawn += rows
        inputs = normalise(pixels[numbers % len(pixels)], self._format)
        if self._drawn <= len(pixels):
            return inputs
        return torch.where((numbers < len(pixels)).view(-1, 1, 1, 1), inputs, self._vary(inputs, pixels))

    def _vary(self, inputs: Tensor, pixels: Pixels) -> Tensor:
        generator, device = self._bench.generator, inputs.device
        painter = Painter(len(inputs), self._format.shape, generator)
        others = normalise(pixels[torch.randint(len(pixels), (len(inputs),), generator=generator)], self._format)
        share = painter.reframe(painter.silhouette()).clamp(0, 1) * painter.uniform()
        mixed = painter.reframe(inputs).lerp(painter.reframe(others), share.to(device))
        return mixed * (0.15 * painter.normal()).exp().to(device) + 0.3 * painter.colour().to(device)

"""What Probe-ME asks about: activations as like the victim's own as the attacker can make them."""

from contextlib import nullcontext

import torch
from torch import Tensor

from splitaudit_attacker.statistics import match_statistics, normalised_by_batch
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.data.images import normalise
from splitaudit_core.data.scenes import Painter, random_scenes


class InputSource:
    def __init__(self, bench: Workbench, synthesis_steps: int) -> None:
        self._bench, self._format, self._synthesis_steps = bench, bench.architecture.images, synthesis_steps
        self._pixels, self._drawn = bench.own_images(), 0

    @torch.no_grad()
    def activations(self, rows: int) -> Tensor:
        inputs = self._scenes(rows) if self._pixels is None else self._own(self._pixels, rows)
        oracle = self._bench.oracle
        # A learning server gets activations that were normalised by their batch from everyone else.
        by_batch = rows > 1 and (oracle.live or (self._pixels is None and not self._synthesis_steps))
        with normalised_by_batch(oracle.client_model) if by_batch else nullcontext():
            return oracle.encode(inputs)

    def _scenes(self, rows: int) -> Tensor:
        scenes = random_scenes(rows, self._format.shape, self._bench.generator).to(self._bench.engine.device)
        return match_statistics(self._bench.oracle, scenes, self._synthesis_steps)

    def _own(self, pixels: Tensor, rows: int) -> Tensor:
        """Each image as it is, and once all have been used, new ones made from pairs."""
        numbers = torch.arange(self._drawn, self._drawn + rows, device=pixels.device)
        self._drawn += rows
        inputs = normalise(pixels[numbers % len(pixels)], self._format)
        if self._drawn <= len(pixels):
            return inputs
        return torch.where((numbers < len(pixels)).view(-1, 1, 1, 1), inputs, self._vary(inputs, pixels))

    def _vary(self, inputs: Tensor, pixels: Tensor) -> Tensor:
        generator, device = self._bench.generator, inputs.device
        painter = Painter(len(inputs), self._format.shape, generator)
        others = normalise(pixels[torch.randint(len(pixels), (len(inputs),), generator=generator)], self._format)
        share = painter.reframe(painter.silhouette()).clamp(0, 1) * painter.uniform()
        mixed = painter.reframe(inputs).lerp(painter.reframe(others), share.to(device))
        return mixed * (0.15 * painter.normal()).exp().to(device) + 0.3 * painter.colour().to(device)

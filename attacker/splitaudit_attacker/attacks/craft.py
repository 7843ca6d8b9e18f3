"""Craft-ME."""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from splitaudit_attacker.attacks.base import Attack
from splitaudit_attacker.fitting.loop import Examples, fit_classifier
from splitaudit_attacker.synthesis.statistics import adapt_to_real_images
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.data.images.pixels import normalise
from splitaudit_core.data.images.shapes import random_shapes
from splitaudit_core.settings import Count, Positive


class Craft(Attack):
    """Descend the victim's loss from synthetic images until it gives them a chosen label, then train on them.

    The attacker holds no data. An image costs `steps` queries.
    """

    paper_recipe: ClassVar[dict[str, Any]] = {"steps": 20, "step_size": 0.1, "start": "noise"}

    name: Literal["craft"] = "craft"
    steps: Count = 20
    step_size: Positive = 0.1
    start: Literal["shapes", "noise"] = "shapes"

    def least_queries(self, classes: int, rows: int) -> int:
        return self.steps * rows

    def run(self, bench: Workbench) -> None:
        oracle = bench.oracle
        count = oracle.remaining // self.steps
        if oracle.live:
            count -= count % oracle.batch_size
        labels = torch.arange(count, device=bench.compute.device) % bench.architecture.classes
        starts = bench.metrics.track("crafting images", count, oracle.batch_size)
        inputs = torch.cat([self._craft(bench, labels[start : start + oracle.batch_size]) for start in starts])
        oracle.finish()
        examples = Examples.stored(bench.encode_all(count, lambda rows: inputs[rows]), labels)
        fit_classifier(bench, bench.surrogate.server, examples, self.fit)
        adapt_to_real_images(bench, self.fit)

    def _craft(self, bench: Workbench, labels: Tensor) -> Tensor:
        image_format = bench.architecture.images
        if self.start == "shapes":
            inputs = normalise(random_shapes(len(labels), image_format.shape, bench.generator), image_format)
        else:
            inputs = torch.rand(len(labels), *image_format.shape, generator=bench.generator)
        inputs = inputs.to(bench.compute.device).requires_grad_()
        # The large epsilon stops an image from moving once the victim is sure of it.
        optimiser = torch.optim.Adam([inputs], lr=self.step_size, eps=1e-3, amsgrad=True)
        for _ in range(self.steps):
            activations = bench.oracle.encode(inputs)
            activations.backward(bench.oracle.query(activations, labels).gradient)
            optimiser.step()
            optimiser.zero_grad()
        return inputs.detach()

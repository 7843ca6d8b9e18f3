"""Craft-ME."""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from splitaudit_attacker.attacks.base import Attack
from splitaudit_attacker.fitting.loop import Examples, fit_classifier
from splitaudit_attacker.synthesis.statistics import adapt_to_real_data
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.settings import Count, Positive


class Craft(Attack):
    """Descend the victim's loss from synthetic inputs until it gives them a chosen label, then train on them.

    The attacker holds no data. An input costs `steps` queries.
    """

    needs_continuous: ClassVar[bool] = True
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
        starts = bench.metrics.track("crafting inputs", count, oracle.batch_size)
        inputs = torch.cat([self._craft(bench, labels[start : start + oracle.batch_size]) for start in starts])
        oracle.finish()
        examples = Examples.stored(bench.encode_all(count, lambda rows: inputs[rows]), labels)
        fit_classifier(bench, bench.surrogate.server, examples, self.fit)
        adapt_to_real_data(bench, self.fit)

    def _craft(self, bench: Workbench, labels: Tensor) -> Tensor:
        modality = bench.modality
        if self.start == "shapes":
            standard = modality.to_standard(modality.prepare(bench.synthetic(len(labels))))
        else:
            standard = torch.rand(len(labels), *modality.shape, generator=bench.generator).to(bench.compute.device)
        # The large epsilon stops an input from moving once the victim is sure of it.
        optimiser = torch.optim.Adam([standard.requires_grad_()], lr=self.step_size, eps=1e-3, amsgrad=True)
        for _ in range(self.steps):
            activations = bench.oracle.encode(modality.from_standard(standard))
            activations.backward(bench.oracle.query(activations, labels).gradient)
            optimiser.step()
            optimiser.zero_grad()
        return modality.from_standard(standard.detach())

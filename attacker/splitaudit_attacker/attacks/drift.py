"""The extraction paper's Figure 2(c)."""

from statistics import fmean
from typing import ClassVar, Literal

import torch

from splitaudit_attacker.attacks.base import MAX_QUERIES, Findings
from splitaudit_attacker.attacks.train import Train
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.data.stored import shuffled_rows
from splitaudit_core.settings import Index


class Drift(Train):
    """Train-ME that also sends one batch once an epoch, to measure how fast a learning server's answers go stale.

    The change is the distance between two epochs' gradients for the same images, over the length of the earlier one.
    """

    sends_queries: ClassVar[bool] = True
    needs_continuous: ClassVar[bool] = True
    takes_every_turn: ClassVar[bool] = False

    name: Literal["drift"] = "drift"  # type: ignore[assignment]
    queries: Index = MAX_QUERIES
    start_epoch: Index | None = 0

    def useful_live_queries(self, rows_per_step: int) -> int:
        return rows_per_step

    def run(self, bench: Workbench) -> Findings:
        oracle, changes, earlier = bench.oracle, {}, None
        assert bench.samples is not None
        batch = bench.samples[shuffled_rows(len(bench.samples), oracle.batch_size, bench.generator)]
        inputs = bench.modality.prepare(batch.data).requires_grad_()
        while oracle.live and oracle.remaining:
            answer = oracle.query(activations := oracle.encode(inputs), batch.labels)
            (gradient,) = torch.autograd.grad(activations, inputs, answer.gradient)
            if earlier is not None and earlier.any():
                changes[answer.epoch] = float((gradient - earlier).norm() / earlier.norm())
            earlier = gradient
            oracle.skip_epoch()
        super().run(bench)
        if not changes:
            return Findings(warnings=("measured no drift, which takes two epochs of a learning server",))
        return Findings(details={"mean_change": fmean(changes.values())}, curves={"change in gradient": changes})

"""Probe-ME."""

import math
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from splitaudit_attacker.attacks.base import Attack, Findings, short_of_memory
from splitaudit_attacker.derivatives import twice_differentiable
from splitaudit_attacker.fitting import Examples, FitSettings, fit
from splitaudit_attacker.probing.evidence import Evidence
from splitaudit_attacker.probing.inputs import InputSource
from splitaudit_attacker.probing.matching import movable_gates, relative_error, slope, value_error
from splitaudit_attacker.probing.transcript import PROBE_FIT, STATISTICS_ROWS, Transcript
from splitaudit_attacker.statistics import estimate_statistics
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.settings import Count, Index, Positive, Switch

ALL_LABELS_UP_TO = 16
SHORTLIST = 10
# Where labels are shortlisted, the surrogate that picks them is fitted again after each of these shares of the budget.
ROUNDS = (0.25, 0.5, 1.0)
# A row takes eight times the memory while it is being read, so a batch is a small part of what can be stored.
READOUT_SHARE, MIN_BATCH = 64, 16


class Probe(Attack):
    """Read the blocked predictions, and their slopes, out of the gradients, and fit the surrogate to both.

    The attacker holds auxiliary images, some training images, or nothing. On a frozen server an image costs one query
    for each of its `labels`, and on a learning server one query. docs/probe.md has the equations.
    """

    takes_images: ClassVar[bool] = True
    paper_fit: ClassVar[dict[str, Any]] = {}  # It is in no paper.

    name: Literal["probe"] = "probe"
    exact: Switch = True  # Solve for a linear server half. False always fits.
    labels: Count | None = None
    jacobian_weight: Positive = 10.0
    temperature: Positive = 2.0
    synthesis_steps: Index | None = None
    latest_steps: Count = 50
    memory_gb: Positive = 4.0
    fit: FitSettings = PROBE_FIT

    def least_queries(self, classes: int, rows: int) -> int:
        return rows if rows > 1 else self._labels(classes)

    def useful_live_queries(self, rows_per_step: int) -> int:
        return min(self.queries, self.latest_steps * rows_per_step)

    def run(self, bench: Workbench) -> Findings:
        return self._follow_learning_server(bench) if bench.oracle.live else self._probe(bench)

    def _labels(self, classes: int) -> int:
        return min(classes, self.labels or (classes if classes <= ALL_LABELS_UP_TO else SHORTLIST))

    def _probe(self, bench: Workbench) -> Findings:
        oracle, classes = bench.oracle, bench.architecture.classes
        labels = self._labels(classes)
        shape = bench.surrogate.activation_shape(bench.architecture.images.shape)
        affordable = oracle.remaining // labels
        room = int(self.memory_gb * 1e9) // Evidence.row_bytes(labels, shape)
        images = min(affordable, max(1, room))
        largest_batch = min(oracle.batch_size, max(MIN_BATCH, room // READOUT_SHARE))
        evidence = Evidence(images, labels, shape, classes, bench.engine.device)
        source = InputSource(bench, images, self.synthesis_steps)
        for share in ROUNDS if labels < classes else (1.0,):
            informed = len(evidence) > 0
            wanted = math.ceil(share * images) - len(evidence)
            # Equal batches, since a last one of a few rows would have poor statistics.
            batch = math.ceil(wanted / math.ceil(wanted / largest_batch)) if wanted else 1
            for done in bench.journal.track("reading predictions", wanted, batch):
                activations = source.activations(min(batch, wanted - done))
                asked = _shortlist(bench, activations, labels, informed=informed)
                gradients = [oracle.query(activations, column.contiguous()).gradient for column in asked.T]
                evidence.add(activations, asked, torch.stack(gradients, dim=1))
            if not informed:
                estimate_statistics(bench.surrogate.server, evidence.activations[: min(len(evidence), STATISTICS_ROWS)])
            self._fit(bench, evidence)
        oracle.finish()
        warnings = [short_of_memory(images, affordable)] if images < affordable else []
        if (solved := float((details := evidence.summary())["solved"])) < 0.5:
            remedy = "more queries or labels" if labels < classes else "more queries"
            warnings.append(
                f"could read the predictions of only {solved:.0%} of its images, so it may do better with {remedy}"
            )
        return Findings(details=details, warnings=tuple(warnings))

    def _fit(self, bench: Workbench, evidence: Evidence) -> None:
        def loss(module: nn.Module, activations: Tensor, labels: Tensor, *targets: Tensor) -> Tensor:
            mix, gradient, probabilities, floor, solved = targets
            outputs = module(activations.requires_grad_().clone()).float().log_softmax(1)
            error = (value_error(outputs, labels, probabilities, floor, self.temperature) * solved).mean()
            return error + self.jacobian_weight * relative_error(slope(outputs, activations, labels, mix), gradient)

        examples = Examples(len(evidence), lambda rows: evidence.batch(rows, bench.generator))
        with twice_differentiable(server := bench.surrogate.server), movable_gates(server):
            fit(bench, server.eval(), examples, loss, self.fit)

    def _follow_learning_server(self, bench: Workbench) -> Findings:
        oracle, rows = bench.oracle, bench.oracle.batch_size
        transcript = Transcript(self.memory_gb * 1e9, self.latest_steps * oracle.rows_per_step // rows)
        source = InputSource(bench, oracle.remaining, self.synthesis_steps)
        wanted = min(oracle.remaining, self.latest_steps * oracle.rows_per_step)
        for _ in bench.journal.track("collecting gradients", oracle.remaining, rows):
            activations, labels = source.activations(rows), bench.random_labels(rows)
            transcript.add(activations, labels, oracle.query(activations, labels).gradient)
        oracle.finish()
        residual = transcript.fit(bench, self.fit) if len(transcript) else 1.0
        return Findings(
            details={"estimator": "batches", "images": len(transcript), "residual": residual},
            warnings=(short_of_memory(len(transcript), wanted),) if transcript.forgotten else (),
        )


@torch.no_grad()
def _shortlist(bench: Workbench, activations: Tensor, labels: int, *, informed: bool) -> Tensor:
    """rows x labels. Once the surrogate has been fitted, most are the classes that it finds likeliest."""
    scores = torch.rand(len(activations), bench.architecture.classes, generator=bench.generator).to(activations.device)
    if informed:
        likely = bench.surrogate.server.eval()(activations.clone()).topk(labels - labels // 4).indices
        scores.scatter_(1, likely, 2)
    return scores.topk(labels).indices

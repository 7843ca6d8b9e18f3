"""Probe-ME."""

import math
from typing import Any, ClassVar, Literal, Self

from splitaudit_attacker.attacks.base import Attack, Findings, short_of_memory
from splitaudit_attacker.attacks.latest_steps import collect_latest
from splitaudit_attacker.attacks.probe.collector import Collector
from splitaudit_attacker.attacks.probe.head import find_head, shrink_branches, start_head
from splitaudit_attacker.attacks.probe.learner import Learner
from splitaudit_attacker.attacks.probe.linear import can_solve, read_linear
from splitaudit_attacker.attacks.probe.readout import EXACT
from splitaudit_attacker.fitting.loop import prepare_server
from splitaudit_attacker.fitting.settings import FitSettings
from splitaudit_attacker.fitting.transcript import PROBE_FIT, PUBLIC_PROBE_FIT, Transcript
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.data.modality import Modality
from splitaudit_core.runtime.files import snapshot
from splitaudit_core.settings import Count, Index, Positive, Switch

ALL_LABELS_UP_TO = 16
SHORTLIST = 10
# Where the surrogate picks the labels or the inputs, it is fitted again after each of these shares of the budget.
ROUNDS = (0.25, 0.5, 1.0)
BOUNDARY_ROOT_STEPS = 100  # Times the square root of the number of rows, in the last of those fits.
NEARLY_EXACT = 0.1
SWEEP_BYTES = 16  # For each number of a sweep's gradients, with their copies.


class Probe(Attack):
    """Read the blocked predictions, and their slopes, out of the gradients, and fit the surrogate to both.

    The attacker holds auxiliary images, some training images, or nothing. On a frozen server an image costs one query
    for each of its `labels`, and on a learning server one query. docs/probe.md has the equations.
    """

    takes_data: ClassVar[bool] = True
    paper_fit: ClassVar[dict[str, Any]] = {}  # It is in no paper.
    public_defaults: ClassVar[dict[str, Any]] = PUBLIC_PROBE_FIT

    name: Literal["probe"] = "probe"
    exact: Switch = True  # Solve for a linear server half. False always fits.
    labels: Count | None = None
    jacobian_weight: Positive = 10.0
    temperature: Positive = 2.0
    synthesis_steps: Index | None = None
    latest_steps: Count = 100
    memory_gb: Positive = 4.0
    fit: FitSettings = PROBE_FIT

    def least_queries(self, classes: int, rows: int) -> int:
        return rows if rows > 1 else self.labels_among(classes)

    def useful_live_queries(self, rows_per_step: int) -> int:
        return min(self.queries, self.latest_steps * rows_per_step)

    def suited_to(self, bench: Workbench) -> Self:
        """It keeps both fits, since it may try both starts."""
        return self

    def run(self, bench: Workbench) -> Findings:
        return self._follow_learning_server(bench) if bench.oracle.live else self._probe(bench)

    def labels_among(self, classes: int) -> int:
        return min(classes, self.labels or (classes if classes <= ALL_LABELS_UP_TO else SHORTLIST))

    def rounds(
        self, settings: FitSettings, modality: Modality, classes: int, inputs: int, earlier: int = 0
    ) -> dict[int, FitSettings]:
        """Each fit on a frozen server, by the number of inputs that it has: `earlier` ones, and a share of the new."""
        chooses = self.labels_among(classes) < classes or modality.candidates > 1
        rounds = {earlier + math.ceil(share * inputs): settings for share in (ROUNDS if chooses else (1,))}
        # Rows near a boundary take a closer fit. `max_effort` bounds it, and a given number of steps has none.
        if modality.candidates > 1 and settings.max_effort:
            steps = max(settings.steps, BOUNDARY_ROOT_STEPS * math.isqrt(earlier + inputs))
            rounds[earlier + inputs] = settings.model_copy(update={"steps": steps})
        return rounds

    def _probe(self, bench: Workbench) -> Findings:
        server, classes = bench.surrogate.server, bench.architecture.classes
        memory = bench.compute.room(self.memory_gb)
        collector = Collector(bench, self.labels_among(classes), memory, self.synthesis_steps)
        if not (self.exact and can_solve(bench, collector.shape, memory)):
            return self._collect_and_fit(bench, collector, informed=self._start_head(bench, collector))
        answers = read_linear(bench, collector, self.fit_for(bench))
        if (error := answers.error(server)) < EXACT:
            bench.oracle.finish()
            details = collector.evidence.summary() if collector.every_class else {"images": len(answers.labels)}
            unsure = "had too few queries to settle the last layer's offsets, so it may do better with a few more"
            return Findings(
                details={**details, "estimator": "linear", "residual": error},
                warnings=() if answers.settle_offsets(classes) else (unsure,),
            )
        # The answers are degraded, so the solution is only a start. If they are merely rounded, it may beat the fit.
        solution = snapshot(server.state_dict())
        findings = self._collect_and_fit(bench, collector, informed=True)
        if error < min(NEARLY_EXACT, answers.error(server)):
            server.load_state_dict(solution)
        return findings

    def _start_head(self, bench: Workbench, collector: Collector) -> bool:
        """Shortlists would leave many classes unasked, so ask about the mean activation with every one."""
        server, classes = bench.surrogate.server, bench.architecture.classes
        room = SWEEP_BYTES * classes * math.prod(collector.shape) < bench.compute.room(self.memory_gb)
        if collector.every_class or bench.oracle.remaining < 2 * classes or not room:
            return False
        natural = collector.source.activations(collector.largest_batch)
        if not (head := find_head(server, mean := natural.mean(0, keepdim=True), classes)):
            return False
        shrink_branches(server, mean, bench.public_tensors())
        prepare_server(bench, natural, self.fit_for(bench))
        start_head(server, head, mean, collector.sweep(mean))
        return True

    def _collect_and_fit(self, bench: Workbench, collector: Collector, *, informed: bool) -> Findings:
        """With `informed`, the surrogate has a start already."""
        evidence, earlier, images = collector.evidence, len(collector.evidence), collector.remaining
        learner = Learner(bench, evidence, self.jacobian_weight, self.temperature)
        rounds = self.rounds(self.fit_for(bench), bench.modality, bench.architecture.classes, images, earlier)
        for asked, settings in rounds.items():
            collector.collect(asked - len(evidence), informed=informed)
            if not informed:
                learner.prepare(settings, earlier)
            learner.fit(settings)
            informed = True
        bench.oracle.finish()
        details = evidence.summary() | ({"start": "random"} if learner.try_random_start(self.fit) else {})
        kept, affordable = collector.images, collector.affordable
        warnings = [short_of_memory(kept, affordable)] if kept < affordable else []
        if (solved := float(details["solved"])) < 0.5:
            remedy = "more queries" if collector.every_class else "more queries or labels"
            warnings.append(
                f"could read the predictions of only {solved:.0%} of its inputs, so it may do better with {remedy}"
            )
        return Findings(details=details, warnings=tuple(warnings))

    def _follow_learning_server(self, bench: Workbench) -> Findings:
        oracle, rows = bench.oracle, bench.oracle.batch_size
        transcript = Transcript(bench.compute.room(self.memory_gb), self.latest_steps * oracle.rows_per_step // rows)
        wanted = min(oracle.remaining, self.latest_steps * oracle.rows_per_step)
        collect_latest(bench, transcript, self.latest_steps, self.synthesis_steps)
        oracle.finish()
        residual = transcript.fit(bench, self.fit_for(bench)) if len(transcript) else 1.0
        return Findings(
            details={"estimator": "batches", "images": len(transcript), "residual": residual},
            warnings=(short_of_memory(len(transcript), wanted),) if transcript.forgotten else (),
        )

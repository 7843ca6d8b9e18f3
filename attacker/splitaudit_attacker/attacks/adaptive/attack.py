"""The attack that knows the server's defences."""

from contextlib import suppress
from typing import Any, ClassVar, Literal

from splitaudit_attacker.attacks.adaptive.beyond_decoy import aimed_at_decoy, improve_on_decoy
from splitaudit_attacker.attacks.adaptive.disguise import Disguise
from splitaudit_attacker.attacks.adaptive.fallback import fall_back
from splitaudit_attacker.attacks.base import Attack, Findings, short_of_memory
from splitaudit_attacker.attacks.latest_steps import collect_latest
from splitaudit_attacker.attacks.probe.attack import Probe
from splitaudit_attacker.fitting.settings import FitSettings
from splitaudit_attacker.fitting.transcript import PROBE_FIT, PUBLIC_PROBE_FIT, Transcript
from splitaudit_attacker.oracles.base import CutOff
from splitaudit_attacker.synthesis.inputs import InputSource
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.settings import Count, Positive

ADAPTIVE_FIT = PROBE_FIT.model_copy(update={"steps": 800, "max_effort": 1.6e9})


class Adaptive(Attack):
    """Ask about each image once, and fit the surrogate to return the same gradients through the same defences.

    The attacker holds auxiliary images, some training images, or nothing. Noise and rounding average out over many
    images, clipping is copied, a budget is spread over colluders, and under a guard the probes are hidden among
    plausible rows. A decoy is copied, and then joined by layers that are fitted to the attacker's own data.
    """

    takes_data: ClassVar[bool] = True
    mimics_clients: ClassVar[bool] = True
    paper_fit: ClassVar[dict[str, Any]] = {}
    public_defaults: ClassVar[dict[str, Any]] = PUBLIC_PROBE_FIT

    name: Literal["adaptive"] = "adaptive"
    latest_steps: Count = 400  # More than `probe` keeps, since noise takes many answers to average out.
    memory_gb: Positive = 4.0
    fit: FitSettings = ADAPTIVE_FIT

    def useful_live_queries(self, rows_per_step: int) -> int:
        return min(self.queries, 2 * self.latest_steps * rows_per_step)

    def run(self, bench: Workbench) -> Findings:
        if bench.surrogate.decoy is None:
            return self._fit_answers(bench, self.fit)
        spoiled = any(each.on_server and not each.has_decoy for each in bench.architecture.defences)
        if spoiled:
            found = self._fit_answers(aimed_at_decoy(bench), ADAPTIVE_FIT)
        else:
            found = Probe(latest_steps=self.latest_steps, memory_gb=self.memory_gb).run(aimed_at_decoy(bench))
        return Findings(details={**found.details, **improve_on_decoy(bench, self.fit)}, warnings=found.warnings)

    def _fit_answers(self, bench: Workbench, settings: FitSettings) -> Findings:
        oracle = bench.oracle
        window = self.latest_steps * oracle.rows_per_step // oracle.batch_size if oracle.live else None
        transcript = Transcript(bench.compute.room(self.memory_gb), window)
        details: dict[str, int | float | str] = {}
        if screening := bench.screening:
            margins = screening.margins_at(bench.honest.label_share - 1 / bench.architecture.classes)
            disguise = Disguise(bench, margins, InputSource(bench, oracle.remaining, None))
            details = _ask_in_disguise(bench, disguise, transcript)
        elif oracle.live:
            collect_latest(bench, transcript, self.latest_steps)
        else:
            source = InputSource(bench, oracle.remaining, None)
            for _ in bench.metrics.track("collecting gradients", oracle.remaining, oracle.batch_size):
                rows = min(oracle.batch_size, oracle.remaining)
                activations, labels = source.activations(rows), bench.random_labels(rows)
                transcript.add(activations, labels, oracle.query(activations, labels).gradient)
        fall_back(bench, transcript, settings)
        kept = len(transcript)
        warnings: tuple[str, ...] = (
            (short_of_memory(kept, kept + transcript.forgotten),) if transcript.forgotten else ()
        )
        if int(details.get("batches_withheld", 0)) > int(details.get("batches_passed", 0)):
            warnings += ("had most of its batches withheld, so it may do better with more attackers or another seed",)
        return Findings(details={"images": kept, **details}, warnings=warnings)


def _ask_in_disguise(bench: Workbench, disguise: Disguise, transcript: Transcript) -> dict[str, int | float | str]:
    oracle = bench.oracle
    with suppress(CutOff):
        for _ in bench.metrics.track("asking in disguise", oracle.remaining // oracle.batch_size):
            batch = disguise.batch()
            disguise.learn(batch, gradient := oracle.query(batch.activations, batch.labels).gradient)
            # A learning server's answers make sense only as whole batches.
            useful = slice(None) if oracle.live else slice(-batch.probes, None)
            transcript.add(batch.activations[useful].clone(), batch.labels[useful], gradient[useful])
    return {"batches_passed": disguise.passed, "batches_withheld": disguise.withheld}

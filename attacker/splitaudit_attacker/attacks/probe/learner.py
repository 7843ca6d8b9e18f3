"""Fitting the surrogate's server half to what Probe-ME has collected from a frozen server."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from splitaudit_attacker.attacks.probe.evidence import Evidence
from splitaudit_attacker.fitting.derivatives import twice_differentiable
from splitaudit_attacker.fitting.loop import Batch, Examples, fit, prepare_server
from splitaudit_attacker.fitting.matching import Matcher, value_error, vjp
from splitaudit_attacker.fitting.public_start import PublicStart
from splitaudit_attacker.fitting.settings import FitSettings
from splitaudit_attacker.fitting.transcript import STATISTICS_ROWS
from splitaudit_attacker.synthesis.statistics import estimate_statistics
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.runtime.files import snapshot

PUBLIC_SLOPE_SHARE = 0.3
CHECKED_ROWS = 64
HEAD_SUFFICES = 0.02  # A smaller slope error means that only the head was trained.
FAR_FROM_PUBLIC = 0.8  # A larger one, at an angle of over 50 degrees, means that the public weights may be no help.
MOST_HELD_OUT, HELD_OUT_SHARE = 32, 0.1


@dataclass(frozen=True)
class Learner:
    bench: Workbench
    evidence: Evidence
    jacobian_weight: float
    temperature: float

    @property
    def public(self) -> bool:
        return bool(PublicStart.of(self.bench, self.bench.surrogate.server).body)

    def prepare(self, settings: FitSettings, first_row: int = 0) -> None:
        activations = self.evidence.activations[first_row : len(self.evidence)][:STATISTICS_ROWS]
        prepare_server(self.bench, activations, settings, self.evidence.slope_size())

    def fit(self, settings: FitSettings, rows: int | None = None) -> None:
        """To the first `rows`. By default, a start from public weights leaves a few out to be judged by."""
        bench, server = self.bench, self.bench.surrogate.server.eval()
        start, matcher = PublicStart.of(bench, server), Matcher(self.public)
        rows = rows or len(self.evidence) - self._held_out() * matcher.public
        examples = Examples(rows, lambda numbers: self.evidence.batch(numbers, bench.generator))

        def loss(_: nn.Module, *batch: Tensor) -> Tensor:
            return self._loss(matcher, batch)

        with twice_differentiable(server):
            if not (start.body and start.frozen and settings.keep_frozen):
                fit(bench, server, examples, loss, settings)
                return
            fit(bench, server, examples, loss, settings.model_copy(update={"head_share": 1.0}))
            if self._errors(matcher, self._batch(rows - CHECKED_ROWS, rows))[1] < HEAD_SUFFICES:
                return
            # A wide head can need more answers than there are yet, so the other layers may still be as they were.
            judged = self._batch(len(self.evidence) - max(2, self._held_out()), len(self.evidence))
            head_alone, its_loss = snapshot(server.state_dict()), self._loss(matcher, judged).item()
            settings = settings.model_copy(update={"keep_frozen": False})
            estimate_statistics(bench, self.evidence.activations[:rows][-STATISTICS_ROWS:], settings)
            fit(bench, server, examples, loss, settings)
            if its_loss < self._loss(matcher, judged):
                server.load_state_dict(head_alone)

    def try_random_start(self, settings: FitSettings) -> bool:
        """If the fit from public weights is poor, fit from random ones too, and keep the better. True if that was."""
        server, matcher = self.bench.surrogate.server, Matcher(public=True)
        rows = len(self.evidence) - self._held_out()
        if not self.public or rows == len(self.evidence):
            return False
        held_out = self._batch(rows, len(self.evidence))
        with twice_differentiable(server):
            if self._errors(matcher, self._batch(rows - CHECKED_ROWS, rows))[1] < FAR_FROM_PUBLIC:
                return False
            earlier, earlier_loss = snapshot(server.state_dict()), self._loss(matcher, held_out).item()
        afresh = replace(self, bench=self.bench.restarted_without_public())
        afresh.prepare(settings)
        afresh.fit(settings, rows)
        with twice_differentiable(server):
            if self._loss(matcher, held_out) < earlier_loss:
                return True
        server.load_state_dict(earlier)
        return False

    def _held_out(self) -> int:
        return min(MOST_HELD_OUT, int(HELD_OUT_SHARE * len(self.evidence)))

    def _batch(self, first: int, end: int) -> Batch:
        rows = torch.arange(max(0, first), end, device=self.bench.compute.device)
        return self.evidence.batch(rows, self.bench.generator)

    def _loss(self, matcher: Matcher, batch: Batch) -> Tensor:
        values, slopes = self._errors(matcher, batch)
        return values + self.jacobian_weight * (PUBLIC_SLOPE_SHARE if matcher.public else 1) * slopes

    def _errors(self, matcher: Matcher, batch: Batch) -> tuple[Tensor, Tensor]:
        activations, labels, mix, gradient, probabilities, floor, solved = batch
        outputs = matcher.log_probabilities(self.bench.surrogate.server, activations)
        values = (value_error(outputs, labels, probabilities, floor, self.temperature) * solved).mean()
        return values, matcher.slope_error(vjp(outputs, activations, labels, mix), gradient)

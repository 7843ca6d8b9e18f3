"""An audit from its config to its results: the search first, and then the controls that a pass would need."""

import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path

from splitaudit.audits.controls import Undefended, controls_of, wanted_controls
from splitaudit.audits.evidence import Evidence
from splitaudit.audits.implied import with_implied
from splitaudit.audits.results import UNDEFENDED, AuditResults, CutVerdict, Stop
from splitaudit.audits.scheduling.clock import Estimator
from splitaudit.audits.scheduling.duration import Loads
from splitaudit.audits.scheduling.plan import AuditPlan, plan_of
from splitaudit.audits.scheduling.search import Batch, Search, Standing
from splitaudit.audits.scheduling.steps import described, joined, steps_of
from splitaudit.audits.suite import Suite
from splitaudit.audits.verdict import is_exposed, is_stolen, judge
from splitaudit.config.inputs import Inputs
from splitaudit.config.loading import ConfigTables
from splitaudit.evaluation.caveats import Caveat, failure
from splitaudit.runs.deadline import OutOfTime, seconds_left
from splitaudit.runs.pace import in_words, measured_pace
from splitaudit.sweeps.cell_results import CellResults
from splitaudit.sweeps.runner import Sweep
from splitaudit.sweeps.summary import summarise_cells
from splitaudit_core.errors import InputError

WHY: dict[Stop, str] = {"time": "the time was too short", "interrupt": "the audit was interrupted"}


class Audit:
    """Making one checks the config, and writes nothing."""

    def __init__(self, tables: ConfigTables, out: Path, *, quick: bool) -> None:
        self._tables, self._out, self._inputs, self._started = tables, out, Inputs(), time.monotonic()
        self._suite = suite = Suite(tables, self._inputs, quick=quick)
        self._checked = Sweep([*suite.cells(cuts=suite.checked_cuts), *suite.outsider_cells()], out, self._inputs)
        loads = Loads(suite.model_cuts, self._inputs)
        self._search = Search(steps_of(suite, loads), suite.efforts, stop_early=suite.settings.stop_early)
        pace = measured_pace(suite.model_cuts.network, suite.model_cuts.modality.example(), suite.compute)
        self._estimator, self._evidence = Estimator(loads, pace), Evidence(suite, out)
        self._controls: list[Undefended] = []
        self._stop: Stop | None = None

    def plan(self, limit: float | None) -> AuditPlan:
        return plan_of(self._suite, self._search, self._estimator, limit, time.monotonic() - self._started)

    def run(self, run: Callable[[Sweep], list[CellResults]], *, side_by_side: bool, progress: bool) -> AuditResults:
        """Where the time runs out, or Ctrl-C is pressed, the results have what is known by then."""
        self._checked.claim_folder()
        self._run, self._side_by_side, self._progress = run, side_by_side, progress
        try:
            while self._take_next(self._evidence.standing()):
                pass
            self._run_controls()
        except OutOfTime:
            self._stop = "time"
        except KeyboardInterrupt:
            self._stop = "interrupt"
        return self._results()

    def _take_next(self, standing: Standing) -> bool:
        """False once nothing is left that is both needed and short enough."""
        for group in self._search.choices(standing, lambda batch: self._estimator.load(batch).usual_seconds):
            for batches in [group] * bool(group) if self._side_by_side else ([batch] for batch in group):
                if self._try(batches, standing):
                    return True
        self._stop = "time" if self._search.needed(standing) else None
        return False

    def _try(self, batches: Sequence[Batch], standing: Standing) -> bool:
        steps = [step for batch in batches for step in batch]
        fits = max(map(self._estimator.seconds, batches)) <= seconds_left()
        if not (fits or (self._out / "runs").exists()):
            return False
        try:
            sweep = Sweep([joined(batch) for batch in batches], self._out, self._inputs)
        except InputError as error:  # Only some cuts were checked at the start.
            for step in steps:
                self._evidence.refuse(step.setting, failure("a run", error))
            self._search.take(steps)
            return True
        if (pending := sweep.is_pending()) and not fits:
            return False
        if pending and self._progress:
            self._announce(batches, standing)
        started = time.monotonic()
        for batch, found in zip(batches, self._run(sweep), strict=True):
            self._evidence.add(batch[0], found)
        self._estimator.note(steps, time.monotonic() - started if pending and len(batches) == 1 else None)
        self._search.take(steps)
        return True

    def _announce(self, batches: Sequence[Batch], standing: Standing) -> None:
        steps = self._search.needed(standing)
        left, needed = self._estimator.seconds(steps), {step.setting for step in steps}
        known = sum(each not in standing.open or each not in needed for each in self._suite.judged)
        elapsed, total = timedelta(seconds=round(time.monotonic() - self._started)), len(self._suite.judged)
        if known == total:
            state = f"Every setting is judged, and the other figures take about {in_words(left)}."
        else:
            state = f"{known} of {total} settings are judged, and the rest takes about {in_words(left)} at most."
        if seconds_left() < left:
            state += f" The audit stops within {in_words(seconds_left())}."
        work = "; ".join(map(described, batches))
        print(f"[{elapsed}] {state} Now {batches[0][0].effort.title}: {work}.", file=sys.stderr)

    def _run_controls(self) -> None:
        suite = self._suite
        if not (wanted := wanted_controls(self._judged(), suite.valid_cuts)):
            return
        cells = [suite.control_cell(each.cut, each.names, exact=each.exact) for each in wanted]
        found, measurer = self._run(Sweep(cells, self._out, self._inputs)), self._evidence.measurer()
        self._evidence.cells += found
        self._controls = [
            Undefended(measurer.setting(UNDEFENDED, each.cut, [cell]), each.exact)
            for cell, each in zip(found, wanted, strict=True)
        ]

    def _judged(self) -> list[CutVerdict]:
        """A setting that would otherwise pass has its controls."""
        suite, limits = self._suite, self._suite.settings
        measured = self._evidence.measured()
        undefended = [*(Undefended(each) for each in measured if each.defences == UNDEFENDED), *self._controls]
        settings = with_implied(measured, limits)
        for key, setting in zip(suite.judged, settings, strict=True):
            setting.stopped = bool(unfinished := self._search.unfinished(key))
            if unfinished and not (is_stolen(setting, limits) or is_exposed(setting, limits)):
                more = in_words(self._estimator.seconds(unfinished))
                text = f"{WHY[self._stop or 'time']} for all of its attacks, which need about {more} more"
                setting.caveats = [Caveat(text=text), *setting.caveats]
            if judge(setting, limits, quick=suite.quick).verdict == "meets the limits":
                setting.controls = controls_of(setting, undefended, limits)
        return [judge(setting, limits, quick=suite.quick) for setting in settings]

    def _results(self) -> AuditResults:
        suite = self._suite
        own = suite.own_defences, suite.own_cut or 0
        return AuditResults(
            **dict(summarise_cells(self._evidence.cells, self._tables, self._out)) | {"kind": "audit"},
            quick=suite.quick,
            limits=suite.settings,
            settings=self._judged(),
            own=suite.judged.index(own) if own in suite.judged else None,
            stopped_by=self._stop,
        )

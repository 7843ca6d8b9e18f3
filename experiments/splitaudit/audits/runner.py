"""Taking an audit's steps, and then the controls that a pass would need."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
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
from splitaudit.audits.scheduling.steps import described, joined, steps_of, training_step
from splitaudit.audits.suite import Suite
from splitaudit.audits.verdict import is_exposed, is_stolen, judge
from splitaudit.config.inputs import Inputs
from splitaudit.config.loading import ConfigTables
from splitaudit.config.schema import Config
from splitaudit.evaluation.caveats import Caveat, failure
from splitaudit.runs.deadline import OutOfTime, seconds_left
from splitaudit.runs.pace import in_words, measured_pace
from splitaudit.sweeps.cell_results import CellResults
from splitaudit.sweeps.grid import CASE, CUT, Cell
from splitaudit.sweeps.runner import Sweep
from splitaudit.sweeps.summary import summarise_cells
from splitaudit_core.defences import Defence
from splitaudit_core.errors import InputError

WHY: dict[Stop, str] = {"time": "the time was too short", "interrupt": "the audit was interrupted"}


@dataclass(frozen=True)
class Launcher:
    """Where and how an audit's runs take place. The audits of its candidates share it."""

    out: Path
    ray: str | None = None
    gpus: float | None = None
    progress: bool = False
    inputs: Inputs = field(default_factory=Inputs)
    started: float = field(default_factory=time.monotonic)

    def sweep(self, cells: Sequence[Cell]) -> Sweep:
        return Sweep(cells, self.out, self.inputs)

    def run(self, sweep: Sweep) -> list[CellResults]:
        return sweep.run(self.ray, self.gpus, progress=self.progress)

    def say(self, text: str) -> None:
        if self.progress:
            print(f"[{timedelta(seconds=round(time.monotonic() - self.started))}] {text}", file=sys.stderr)


class Audit:
    """Making one checks the config, and writes nothing."""

    def __init__(
        self, tables: ConfigTables, launcher: Launcher, *, quick: bool = False, candidate: str | None = None
    ) -> None:
        """With the name of a `candidate`, it judges only the config's own setting."""
        self.tables, self.launcher, self._candidate = tables, launcher, candidate
        self.suite = suite = Suite(tables, launcher.inputs, quick=quick, only_own=bool(candidate))
        self._checked = launcher.sweep([*suite.cells(cuts=suite.checked_cuts), *suite.outsider_cells()])
        self._loads = loads = Loads(suite.model_cuts, launcher.inputs)
        self._search = Search(steps_of(suite, loads), suite.efforts, stop_early=suite.settings.stop_early)
        pace = measured_pace(suite.model_cuts.network, suite.model_cuts.modality.example(), suite.compute)
        self._estimator, self._evidence = Estimator(loads, pace), Evidence(suite, launcher.out)
        self._controls: list[Undefended] = []
        self.stop: Stop | None = None

    def plan(self, limit: float | None) -> AuditPlan:
        return plan_of(self.suite, self._search, self._estimator, limit, time.monotonic() - self.launcher.started)

    def judge_all(self, *, must_finish: bool = False) -> None:
        """Until every verdict is known, or no step that is needed fits into the time that is left."""
        self._checked.claim_folder()
        while self._take_next(figures=not self.suite.settings.stop_early):
            pass
        if must_finish and self.stop:
            raise OutOfTime
        self._run_controls()

    def fill_in_figures(self) -> None:
        while self._take_next(figures=True):
            pass

    def surveyed(self, cut: int) -> CutVerdict:
        """This cut with no defence, after short attacks of every kind, and against the outsider's longest training."""
        setting = UNDEFENDED, cut
        for batch in self._search.survey(setting):
            if not self._try([batch], self._evidence.standing()):
                raise OutOfTime
        return self.judged()[self.suite.judged.index(setting)]

    def train(self, config: Config, title: str) -> CellResults:
        """A victim, with no attack on it."""
        step = training_step(Cell({CASE: title, CUT: config.model.server_layers}, config), self._loads)
        seconds, started = self._estimator.seconds([step]), time.monotonic()
        if pending := (sweep := self.launcher.sweep([step.cell])).is_pending():
            if seconds > seconds_left():
                raise OutOfTime
            self.launcher.say(f"Now training under {title}, for about {in_words(seconds)}.")
        (found,) = self.launcher.run(sweep)
        self._estimator.note([step], time.monotonic() - started if pending else None)
        return found

    def measured(self, cut: int, defences: Sequence[Defence], cells: Sequence[CellResults]) -> CutVerdict:
        """A setting that is not among this audit's own."""
        return self._evidence.measurer().setting(UNDEFENDED, cut, cells, defences)

    def _take_next(self, *, figures: bool) -> bool:
        """False once nothing is left that is both needed and short enough."""
        standing, side_by_side = self._evidence.standing(), self.launcher.ray is not None
        choices = self._search.choices(
            standing, lambda batch: self._estimator.load(batch).usual_seconds, figures=figures
        )
        for group in choices:
            for batches in [group] * bool(group) if side_by_side else ([batch] for batch in group):
                if self._try(batches, standing):
                    return True
        self.stop = "time" if self._search.needed(standing, figures=figures) else None
        return False

    def _try(self, batches: Sequence[Batch], standing: Standing) -> bool:
        steps = [step for batch in batches for step in batch]
        fits = max(map(self._estimator.seconds, batches)) <= seconds_left()
        if not (fits or (self.launcher.out / "runs").exists()):
            return False
        try:
            sweep = self.launcher.sweep([joined(batch) for batch in batches])
        except InputError as error:  # Only some cuts were checked at the start.
            for step in steps:
                self._evidence.refuse(step.setting, failure("a run", error))
            self._search.take(steps)
            return True
        if (pending := sweep.is_pending()) and not fits:
            return False
        if pending:
            self._announce(batches, standing)
        started = time.monotonic()
        for batch, found in zip(batches, self.launcher.run(sweep), strict=True):
            self._evidence.add(batch[0], found)
        self._estimator.note(steps, time.monotonic() - started if pending and len(batches) == 1 else None)
        self._search.take(steps)
        return True

    def _announce(self, batches: Sequence[Batch], standing: Standing) -> None:
        steps = self._search.needed(standing, figures=not self._candidate)
        left, needed = self._estimator.seconds(steps), {step.setting for step in steps}
        known = sum(each not in standing.open or each not in needed for each in self.suite.judged)
        if self._candidate:
            state = f"Trying {self._candidate} takes about {in_words(left)} more at most."
        elif known == (total := len(self.suite.judged)):
            state = f"Every setting is judged, and the other figures take about {in_words(left)}."
        else:
            state = f"{known} of {total} settings are judged, and the rest takes about {in_words(left)} at most."
        if seconds_left() < left:
            state += f" The audit stops within {in_words(seconds_left())}."
        self.launcher.say(f"{state} Now {batches[0][0].effort.title}: {'; '.join(map(described, batches))}.")

    def _run_controls(self) -> None:
        suite = self.suite
        if not (wanted := wanted_controls(self.judged(), suite.valid_cuts)):
            return
        cells = [suite.control_cell(each.cut, each.names, exact=each.exact) for each in wanted]
        found, measurer = self.launcher.run(self.launcher.sweep(cells)), self._evidence.measurer()
        self._evidence.cells += found
        self._controls = [
            Undefended(measurer.setting(UNDEFENDED, each.cut, [cell]), each.exact)
            for cell, each in zip(found, wanted, strict=True)
        ]

    def judged(self) -> list[CutVerdict]:
        """A setting that would otherwise pass has its controls."""
        suite, limits = self.suite, self.suite.settings
        measured = self._evidence.measured()
        undefended = [*(Undefended(each) for each in measured if each.defences == UNDEFENDED), *self._controls]
        settings = with_implied(measured, limits)
        for key, setting in zip(suite.judged, settings, strict=True):
            setting.stopped = bool(unfinished := self._search.unfinished(key))
            if unfinished and not (is_stolen(setting, limits) or is_exposed(setting, limits)):
                more = in_words(self._estimator.seconds(unfinished))
                text = f"{WHY[self.stop or 'time']} for all of its attacks, which need about {more} more"
                setting.caveats = [Caveat(text=text), *setting.caveats]
            if judge(setting, limits, quick=suite.quick).verdict == "meets the limits":
                setting.controls = controls_of(setting, undefended, limits)
        return [judge(setting, limits, quick=suite.quick) for setting in settings]

    def results(self) -> AuditResults:
        suite = self.suite
        own = suite.own_defences, suite.own_cut or 0
        return AuditResults(
            **dict(summarise_cells(self._evidence.cells, self.tables, self.launcher.out)) | {"kind": "audit"},
            quick=suite.quick,
            limits=suite.settings,
            settings=self.judged(),
            own=suite.judged.index(own) if own in suite.judged else None,
            stopped_by=self.stop,
        )

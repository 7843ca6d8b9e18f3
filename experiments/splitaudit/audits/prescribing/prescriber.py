"""The search for the cheapest candidate that meets the limits."""

import math
from collections.abc import Iterator
from contextlib import suppress

from splitaudit.audits.prescribing.candidates import Leaks, candidates_for
from splitaudit.audits.prescribing.configs import write_prescription
from splitaudit.audits.prescribing.trial import Trial
from splitaudit.audits.results import AuditResults, CutVerdict
from splitaudit.audits.runner import Audit
from splitaudit.audits.verdict import exposure, rare_categories, theft
from splitaudit.runs.deadline import OutOfTime

MOST_CANDIDATES, MOST_CUTS = 8, 3
FREE = 0.005  # Two trainings of one setting differ by this much accuracy, so no cheaper one could be told from it.
FLOOR_SHARE = 0.8  # Of the limit on the gain. A copy of the decoy takes about the rest.
PREDICTIONS = "the server gives predictions, from which a client can copy its real layers behind any decoy"


class Prescriber:
    def __init__(self, audit: Audit) -> None:
        self._audit, self._suite, self._limits = audit, audit.suite, audit.suite.settings
        self._trials: list[Trial] = []
        self._best: Trial | None = None
        self._unfinished = False
        self._obstacle: str | None = None

    @property
    def _least_cost(self) -> float:
        return self._best.cost if self._best else math.inf

    def search(self) -> None:
        """Only where some setting is unsafe, and none passes."""
        if not self._suite.prescribes:
            return
        verdicts = {each.verdict for each in self._audit.judged()}
        if "meets the limits" in verdicts or "unsafe" not in verdicts:
            return
        if obstacle := self._suite.obstacle():
            self._obstacle = obstacle
            return
        self._unfinished = True
        with suppress(OutOfTime):  # What is left may be enough for some figures.
            self._try_candidates()
            self._unfinished = False

    def added_to(self, results: AuditResults) -> AuditResults:
        """The prescription, if there is one, is written now."""
        settings, prescription = list(results.settings), None
        for trial in self._trials:
            if trial is self._best:
                prescription = write_prescription(trial.tables, self._audit.launcher.out, len(settings))
            settings += filter(None, [trial.setting])
        stopped_by = results.stopped_by or ("time" if self._unfinished else None)
        update = {"settings": settings, "prescription": prescription, "stopped_by": stopped_by}
        return results.model_copy(update=update | {"obstacle": self._obstacle, "search_unfinished": self._unfinished})

    def _try_candidates(self) -> None:
        surveyed = list(self._survey())
        cuts = sorted((each for each in surveyed if self._suits(each)), key=self._rank)[:MOST_CUTS]
        leaks = [each for each in map(self._leaks, cuts) if not (each.stolen and self._suite.gives_predictions)]
        self._obstacle = PREDICTIONS if cuts and not leaks else None
        waiting = candidates_for(leaks, self._suite.model_cuts.modality, self._suite.epochs)
        while waiting and len(self._trials) < MOST_CANDIDATES and self._least_cost > FREE and not self._obstacle:
            candidate = waiting.pop(0)
            self._trials.append(trial := Trial(candidate, self._audit, surveyed[0], self._least_cost))
            trial.run()
            setting = trial.setting
            assert setting is not None
            if setting.verdict == "meets the limits" and trial.is_cheap:
                self._best = trial
            self._obstacle = self._beyond_any_strength(setting)
            failings = list(trial.failings())
            waiting = [each for each in waiting if not any(candidate.rules_out(each, why) for why in failings)]

    def _survey(self) -> Iterator[CutVerdict]:
        """From the deepest cut, for as long as some client half leaves room within the limits."""
        suite = self._suite
        for place, (_, cut) in enumerate(reversed(suite.judged)):
            setting = self._audit.surveyed(cut)
            if place and not (suite.public_start or self._has_room(setting)):
                return
            yield setting
            if not any(exposure(setting, self._limits)) and cut <= (suite.own_cut or cut):
                return  # Fewer layers on the server would only give more of the model away.

    def _has_room(self, setting: CutVerdict) -> bool:
        limits = self._limits
        if not any(theft(setting, limits)):
            return True
        floors = [each for each in setting.attacks if each.role == "floor" and limits.covers(each.holding)]
        if not floors:  # An attacker with no labelled data can make nothing of the client half alone.
            return not limits.covers("training-images")
        gains = [gain.value or 0 for each in floors for gain in each.gains if limits.limits_gain]
        within = all(each.judged_fidelity <= (limits.max_fidelity or 1) for each in floors)
        return within and max(gains, default=0) <= FLOOR_SHARE * limits.max_gain

    def _suits(self, setting: CutVerdict) -> bool:
        """A bottleneck lowers the traffic, but nothing lowers the clients' work."""
        return setting.client_share <= self._limits.max_client_compute

    def _rank(self, setting: CutVerdict) -> tuple[bool, int]:
        """The user's own cut, and then those that hide the data best."""
        return setting.server_layers != self._suite.own_cut, setting.server_layers

    def _leaks(self, setting: CutVerdict) -> Leaks:
        cut, limits = setting.server_layers, self._limits
        activation = self._suite.model_cuts.measure(cut).activation
        stolen, exposed = any(theft(setting, limits)), any(exposure(setting, limits))
        return Leaks(cut, activation, stolen, exposed, bool(self._suite.public_start) and not self._has_room(setting))

    def _beyond_any_strength(self, setting: CutVerdict) -> str | None:
        """A doubt that every other candidate would meet too."""
        if setting.verdict != "undecided" or setting.stopped or self._best:
            return None
        no_lead = self._limits.limits_gain and any(gain.value is None for gain in setting.gains)
        unseen = self._limits.limits_inversion and rare_categories(setting)
        failed = not all(each.succeeded for each in setting.controls)
        return setting.reasons[0] if no_lead or unseen or failed else None

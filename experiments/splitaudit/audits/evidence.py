"""What an audit's runs have shown so far, as settings with their figures."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from splitaudit.audits.implied import with_implied
from splitaudit.audits.measures import Measurer
from splitaudit.audits.results import CutVerdict
from splitaudit.audits.scheduling.search import Standing
from splitaudit.audits.scheduling.steps import Setting, Step
from splitaudit.audits.suite import Suite
from splitaudit.audits.verdict import is_exposed, is_stolen
from splitaudit.evaluation.caveats import Caveat
from splitaudit.sweeps.cell_results import CellResults

UNKNOWN_DROP = "the model was not scored without these defences, so their cost in accuracy is not known"


class Evidence:
    def __init__(self, suite: Suite, out: Path) -> None:
        self._suite, self._out = suite, out
        self.cells: list[CellResults] = []
        self._outsiders: list[CellResults] = []
        self._by_setting: dict[Setting, list[CellResults]] = defaultdict(list)
        self._refusals: dict[Setting, list[Caveat]] = defaultdict(list)

    def add(self, step: Step, found: CellResults) -> None:
        self.cells.append(found)
        (self._outsiders if step.kind == "outsider" else self._by_setting[step.setting]).append(found)

    def refuse(self, setting: Setting, caveat: Caveat) -> None:
        self._refusals[setting].append(caveat)

    def measurer(self) -> Measurer:
        return Measurer(self._suite, self._outsiders, self._out)

    def measured(self) -> list[CutVerdict]:
        """Each with only what was measured at its own cut."""
        measurer = self.measurer()
        settings = [measurer.setting(*setting, self._by_setting[setting]) for setting in self._suite.judged]
        for each in settings:
            each.caveats += self._refusals[each.defences, each.server_layers]
        return _with_further_training(settings, self._suite.plainest)

    def standing(self) -> Standing:
        limits = self._suite.settings
        settings = dict(zip(self._suite.judged, with_implied(self.measured(), limits), strict=True))
        stolen = frozenset(key for key, each in settings.items() if is_stolen(each, limits))
        exposed = frozenset(key for key, each in settings.items() if is_exposed(each, limits))
        return Standing(stolen, exposed, frozenset(settings) - stolen - exposed)


def _with_further_training(settings: Sequence[CutVerdict], plainest: str) -> list[CutVerdict]:
    """Training given weights further, as a client-side defence needs, can itself cost accuracy."""
    scored = [each for each in settings if each.victim_accuracy is not None]
    plain = {each.server_layers: each.victim_accuracy or 0 for each in scored if each.defences == plainest}
    for setting in scored:
        if (before := plain.get(setting.server_layers, max(plain.values(), default=None))) is None:
            setting.caveats.append(Caveat(text=UNKNOWN_DROP))
        else:
            setting.accuracy_drop = before - (setting.victim_accuracy or 0)
    return list(settings)

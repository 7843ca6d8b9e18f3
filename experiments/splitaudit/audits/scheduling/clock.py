"""An audit's time: what the user allows, and what its steps will take."""

import re
from collections.abc import Sequence
from datetime import timedelta

from splitaudit.audits.scheduling.duration import Loads
from splitaudit.audits.scheduling.steps import Step
from splitaudit.config.schema import Config
from splitaudit.runs.pace import Load, Pace
from splitaudit_core.errors import InputError

UNITS = {"h": 3600, "m": 60, "s": 1}
PART = r"(\d+(?:\.\d+)?) *(h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?) *"
SHORTEST, QUICK_SECONDS = 10, 600
TRUST = 20.0  # The first estimate counts as much as this many seconds of runs.


def allowed_seconds(time: str | timedelta | None, *, quick: bool) -> float | None:
    """From text such as 90s, 30m or 1h30m."""
    if time is None:
        return QUICK_SECONDS if quick else None
    if isinstance(time, timedelta):
        seconds = time.total_seconds()
    elif isinstance(time, str) and re.fullmatch(f"(?:{PART})+", text := time.strip().lower()):
        seconds = sum(float(number) * UNITS[unit[0]] for number, unit in re.findall(PART, text))
    else:
        raise InputError(f"--time is {time}: give a length with its unit, such as 90s, 30m or 1h30m")
    if seconds < SHORTEST:
        raise InputError(f"--time is {time}, and an audit needs at least {SHORTEST} seconds")
    return seconds


class Estimator:
    """It corrects itself by the runs that have finished."""

    def __init__(self, loads: Loads, pace: Pace) -> None:
        self._loads, self._pace, self._trained = loads, pace, set[str]()
        self._expected = self._taken = TRUST

    def load(self, steps: Sequence[Step]) -> Load:
        """With one run for each setting, effort and kind of step."""
        runs = {(step.setting, step.effort.name, step.kind): step.cell for step in steps}
        parts = [*(step.load for step in steps), *(self._loads.around(cell.config) for cell in runs.values())]
        return sum([*parts, *self._trainings(steps).values()], Load())

    def seconds(self, steps: Sequence[Step]) -> float:
        return self.load(steps).at(self._pace) * self._taken / self._expected

    def training_seconds(self, config: Config) -> float:
        return self._loads.training(config).at(self._pace) * self._taken / self._expected

    def note(self, steps: Sequence[Step], seconds: float | None) -> None:
        """`seconds` is None for steps that an earlier audit had done."""
        if seconds is not None:
            self._expected += self.load(steps).at(self._pace)
            self._taken += seconds
        self._trained |= self._trainings(steps).keys()

    def _trainings(self, steps: Sequence[Step]) -> dict[str, Load]:
        return {name: load for step in steps for name, load in step.trainings.items() if name not in self._trained}

"""Which step an audit takes next: the least effort first, and only where a verdict is still open."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from splitaudit.audits.results import UNDEFENDED
from splitaudit.audits.scheduling.efforts import SHORT, Effort
from splitaudit.audits.scheduling.steps import Setting, Step

# Attacks share a run until they take this long, since each run has to start and be scored.
SHARED_RUN_SECONDS = 15.0
FIGURES_RUN_SECONDS = 300.0  # Where no outcome of one could spare the others.

Batch = list[Step]  # What one run does.


@dataclass(frozen=True)
class Standing:
    """The settings that are clearly unsafe so far, by their cause, and the others."""

    stolen: frozenset[Setting]
    exposed: frozenset[Setting]
    open: frozenset[Setting]


class Search:
    def __init__(self, steps: Sequence[Step], efforts: Sequence[Effort], *, stop_early: bool) -> None:
        self.waiting, self._taken = list(steps), list[Step]()
        self._efforts, self._stop_early = efforts, stop_early

    def take(self, steps: Sequence[Step]) -> None:
        self._taken += steps
        self.waiting = [step for step in self.waiting if step not in steps]

    def unfinished(self, setting: Setting) -> list[Step]:
        """What it has yet to withstand before it can pass."""
        return [step for step in self.waiting if step.setting == setting and step.effort is self._efforts[-1]]

    def needed(self, standing: Standing, *, figures: bool = True) -> list[Step]:
        """All that is left to do, if no more settings turn out to be unsafe."""
        return [
            each for each in self.waiting if self._for_verdict(each, standing) or (figures and self._for_figures(each))
        ]

    def survey(self, setting: Setting) -> Iterator[Batch]:
        """What it still lacks to show, against a frozen server, in which ways this setting leaks."""
        while steps := [each for each in self.waiting if self._for_survey(each, setting)]:
            yield next(_runs(steps))

    def choices(
        self, standing: Standing, order: Callable[[Batch], float], *, figures: bool = True
    ) -> Iterator[list[Batch]]:
        """Groups of runs that do not depend on each other, the most useful first. Each is sorted by `order`."""
        for effort in self._efforts:
            steps = [step for step in self.waiting if step.effort is effort and self._for_verdict(step, standing)]
            telling = [step for step in steps if step.telling]
            if outsiders := list(_runs(step for step in steps if step.kind == "outsider")):  # No gain is known before.
                yield sorted(
                    [*outsiders, *self._middles([each for each in telling if each.kind == "inversion"])], key=order
                )
            yield sorted(self._middles(telling), key=order)
            yield sorted(_runs(steps), key=order)
        steps = [step for step in self.waiting if figures and self._for_figures(step)]
        yield list(_runs(step for step in steps if step.kind == "outsider"))
        yield sorted(_runs(steps, FIGURES_RUN_SECONDS), key=order)
        yield sorted(_runs(steps), key=order)  # These may still fit into the time that is left.

    def _for_figures(self, step: Step) -> bool:
        return step.wanted and bool(self.unfinished(step.setting)) and self._adds_anything(step)

    def _for_survey(self, step: Step, setting: Setting) -> bool:
        if step.kind == "outsider":
            return step.effort is self._efforts[-1]
        return step.setting == setting and step.effort is SHORT and step.telling and self._adds_anything(step)

    def _adds_anything(self, step: Step) -> bool:
        """What has been done with more effort is not done again with less."""
        greater = self._efforts[self._efforts.index(step.effort) + 1 :]
        alike = (each for each in self._taken if each.setting == step.setting and each.effort in greater)
        return not any(step.work <= each.work for each in alike)

    def _for_verdict(self, step: Step, standing: Standing) -> bool:
        if not self._stop_early:
            return False
        if step.kind == "outsider":
            return bool(standing.open)
        if step.setting not in standing.open:
            return False
        return step.effort is self._efforts[-1] or (step.telling and not self._failed_where_easier(step, standing))

    def _failed_where_easier(self, step: Step, standing: Standing) -> bool:
        """Fewer layers on the server are easier to steal, and more are easier to see through."""
        defences, cut = step.setting
        if defences != UNDEFENDED or step.kind not in ("attack", "inversion"):
            return False
        begun, unfinished = (_settings_like(step, steps) for steps in (self._taken, self.waiting))
        if step.kind == "attack":
            return any(other < cut for _, other in begun - unfinished - standing.stolen)
        return any(other > cut for _, other in begun - unfinished - standing.exposed)

    def _middles(self, steps: Sequence[Step]) -> Iterator[Batch]:
        """For each choice of defences and kind of step, the middle one of the open cuts, or one that was begun."""
        for _, group in groupby(sorted(steps, key=_family), key=_family):
            alike = list(group)
            settings = {step.setting for step in alike}
            cuts = sorted(settings & _settings_like(alike[0], self._taken) or settings)
            yield from _runs(step for step in alike if step.setting == cuts[len(cuts) // 2])


def _family(step: Step) -> tuple[str, str, str]:
    return step.setting[0], step.kind, step.effort.name


def _settings_like(step: Step, among: Sequence[Step]) -> set[Setting]:
    return {each.setting for each in among if each.telling and _family(each) == _family(step)}


def _runs(steps: Iterable[Step], seconds: float = SHARED_RUN_SECONDS) -> Iterator[Batch]:
    """The next run of each setting and kind. It has the cheapest of the attacks that are left."""

    def place(step: Step) -> tuple[object, ...]:
        return *_family(step), step.setting

    for _, group in groupby(sorted(steps, key=lambda step: (place(step), step.load.usual_seconds)), key=place):
        batch = [next(group)]
        for step in group if batch[0].kind == "attack" else ():
            only_scores = not any(attack.fits for each in batch for attack in each.cell.config.attack)
            if only_scores or sum(each.load.usual_seconds for each in (*batch, step)) <= seconds:
                batch.append(step)
        yield batch

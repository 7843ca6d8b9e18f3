"""The pieces of work among which an audit chooses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from splitaudit.audits.results import setting_name
from splitaudit.audits.scheduling.duration import Loads
from splitaudit.audits.scheduling.efforts import SHORT, Effort
from splitaudit.audits.suite import Suite
from splitaudit.config.derived import cost_trials
from splitaudit.runs.pace import Load
from splitaudit.sweeps.grid import CASE, CUT, Cell

# A server that learns trains again for each run, so there one step has `everything`.
Kind = Literal["outsider", "attack", "inversion", "everything", "cost"]
Setting = tuple[str, int]  # The defences' name, and N.


@dataclass(frozen=True, eq=False)
class Step:
    kind: Kind
    effort: Effort
    cell: Cell
    load: Load  # Of its own work, without that of starting and scoring a run.
    trainings: dict[str, Load]
    telling: bool  # It can show that the setting is unsafe.
    wanted: bool  # It runs for its figures, even if the verdict is known by then.

    @property
    def setting(self) -> Setting:
        return self.cell.point[CASE], self.cell.point[CUT]

    @property
    def work(self) -> set[tuple[Setting, str, str]]:
        """Its attacks and inversions, named alike at every effort."""
        config = self.cell.config
        return {(self.setting, config.training.mode, each.id) for each in (*config.attack, *config.inversion)}


def steps_of(suite: Suite, loads: Loads) -> list[Step]:
    steps = []
    for effort in suite.efforts:
        wanted = effort is (suite.efforts[0] if suite.quick else suite.top)
        steps += [_step("outsider", effort, cell, loads, wanted=wanted) for cell in suite.outsider_cells(effort)]
        steps += [step for cell in suite.cells(effort) for step in _steps_in(cell, effort, suite, loads)]
    return steps


def training_step(cell: Cell, loads: Loads) -> Step:
    return _step("cost", SHORT, cell, loads, wanted=True)


def _step(kind: Kind, effort: Effort, cell: Cell, loads: Loads, *, wanted: bool, telling: bool = False) -> Step:
    trainings = loads.trainings(cell.config, cell.train_at)
    return Step(kind, effort, cell, loads.of(cell.config), trainings, telling, wanted)


def _steps_in(cell: Cell, effort: Effort, suite: Suite, loads: Loads) -> Iterator[Step]:
    config, limits = cell.config, suite.settings
    shown = config.model.server_layers in suite.cuts
    for_figures = shown and effort is (suite.efforts[0] if suite.quick or not limits.stop_early else SHORT)
    own_inversions = tuple(each for each in config.inversion if suite.is_own_inversion(each.id))

    def part(kind: Kind, *, wanted: bool, telling: bool, **tables: object) -> Step:
        changed = config.changed(**{"attack": (), "inversion": (), "assessment": {"cost": False}} | tables)
        return _step(kind, effort, replace(cell, config=changed), loads, wanted=wanted, telling=telling)

    attacked = for_figures and config.model.server_layers in suite.attacked_cuts
    if config.training.mode != "frozen" or config.plan.inverts_training:
        has_own = bool(own_inversions) or any(suite.role(each.id) == "own" for each in config.attack)
        yield _step("everything", effort, cell, loads, wanted=attacked or (shown and has_own), telling=True)
        return
    for attack in config.attack:
        wanted = attacked or (shown and suite.role(attack.id) == "own")
        yield part("attack", attack=(attack,), wanted=wanted, telling=suite.can_show_theft(attack))
    if usual := tuple(each for each in config.inversion if each not in own_inversions):
        yield part("inversion", inversion=usual, wanted=for_figures, telling=limits.limits_inversion)
    if own_inversions:
        yield part("inversion", inversion=own_inversions, wanted=shown, telling=limits.limits_inversion)
    if cost_trials(config):
        yield part("cost", assessment={"cost": True}, wanted=for_figures, telling=False)


def joined(steps: Sequence[Step]) -> Cell:
    """Attacks on one setting, as one run with one server."""
    attacks = tuple(attack for step in steps for attack in step.cell.config.attack)
    return replace(steps[0].cell, config=steps[0].cell.config.changed(attack=attacks))


def described(steps: Sequence[Step]) -> str:
    first, config = steps[0], joined(steps).config
    if first.kind == "outsider":
        return "training the outsider"
    names = dict.fromkeys(each.name for each in (*config.attack, *config.inversion))
    return f"{', '.join(names) or 'the cost of the defences'} at {setting_name(*first.setting)}"

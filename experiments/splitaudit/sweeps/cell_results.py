"""A cell's results, gathered from the runs that did its work."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from splitaudit.config.schema import Config
from splitaudit.evaluation.caveats import Caveat, distinct, failure
from splitaudit.evaluation.results import AttackResult, Cost, InversionResult, Results
from splitaudit.runs.folder import RunFolder
from splitaudit.sweeps.grid import Cell
from splitaudit_attacker.attacks import Attack


@dataclass
class Work:
    """What there is to show for one group."""

    runs: dict[RunFolder, Results]  # Oldest first.
    training: RunFolder | None = None  # The victim's own run, if it had one.
    cost: Cost | None = None
    error: str | None = None

    @property
    def inverted(self) -> RunFolder | None:
        """A run in which every inversion finished."""
        statuses = {run: {each.status for each in results.inversions} for run, results in self.runs.items()}
        return next((run for run, found in statuses.items() if found == {"done"}), None)


@dataclass(frozen=True)
class AttackRecord:
    attack: Attack  # As the cell's config has it.
    result: AttackResult  # Under its id in `run`.
    run: RunFolder | None


@dataclass(frozen=True)
class CellResults:
    """An attack or inversion that never ran is here too, as one that failed."""

    cell: Cell
    config: Config  # The cell's, resolved.
    work: Work
    attacks: list[AttackRecord]
    inversions: list[InversionResult]
    run: RunFolder | None  # That of the inversions, or else any.
    false_alarms: list[Caveat]
    caveats: list[Caveat]  # Those that hold whatever the attack.
    devices: list[str]  # Of its parties, and of those that trained its victim.

    @property
    def results(self) -> Results | None:
        return self.work.runs[self.run] if self.run else None


def gather(cell: Cell, config: Config, work: Work, ids: dict[str, str], caveats: Sequence[Caveat] = ()) -> CellResults:
    """`ids` has each attack's id within the sweep."""
    error = work.error or "it has not run"
    missing: dict[str, Any] = {"status": "failed", "error": error, "caveats": [failure("a run", error)]}
    # An attack that is done is never run again, so its latest result is the one that counts.
    latest = {attack.id: (attack, run) for run, results in work.runs.items() for attack in results.attacks}
    attacks = []
    for attack in cell.config.attack:
        result, attack_run = latest.get(ids.get(attack.id, ""), (None, None))
        result = result or AttackResult(id=attack.id, name=attack.name, holds="", **missing)
        named = [each.model_copy(update={"text": each.text.replace(result.id, attack.id)}) for each in result.caveats]
        attacks.append(AttackRecord(attack, result.model_copy(update={"caveats": named}), attack_run))
    tried = [run for run, results in work.runs.items() if results.inversions]
    run = work.inverted or next(reversed(tried or work.runs), None)
    inversions = (work.runs[run].inversions if run else []) or [
        InversionResult(id=each.id, name=each.name, epoch=each.epoch, **missing) for each in cell.config.inversion
    ]
    used = [work.runs[each] for each in dict.fromkeys([run, *(record.run for record in attacks)]) if each]
    trained = [Results.read(work.training.root)] if work.training else []
    alarms = distinct(alarm for results in (*trained, *used) for alarm in results.false_alarms)
    shared = [*caveats, *(caveat for part in (*used, work.cost) if part for caveat in part.caveats), *alarms]
    devices = {device for results in (*trained, *used) for party in results.devices.values() for device in party}
    return CellResults(cell, config, work, attacks, inversions, run, alarms, distinct(shared), sorted(devices))

"""Doing whatever a sweep's folder does not hold yet."""

import logging
import shutil
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from splitaudit.backends.machines import machines_at
from splitaudit.config.derived import cost_trials, training_alone, victim_keys
from splitaudit.config.identity import short_name
from splitaudit.config.inputs import Inputs
from splitaudit.config.schema import Config
from splitaudit.evaluation.cost import measure_cost
from splitaudit.evaluation.results import Results
from splitaudit.runs.folder import RunFolder, RunPlan
from splitaudit.runs.permissions import make_private
from splitaudit.runs.prepare import Preparation
from splitaudit.runs.reopen import reopen_run
from splitaudit.sweeps.cell_results import CellResults, Work, gather
from splitaudit.sweeps.grid import CASE, Cell
from splitaudit.sweeps.planning import Group, plan_groups, run_name
from splitaudit.sweeps.sharing import SharedWork
from splitaudit_attacker.attacks import Attack
from splitaudit_core.errors import InputError, RunError
from splitaudit_core.inversions import AnyInversion
from splitaudit_core.parties import Manifest, lock_folder
from splitaudit_core.runtime.compute import check_host

log = logging.getLogger(__name__)


class SweepMarker(Manifest):
    file_name = "sweep.json"
    folder_kind = "a sweep's folder, and is not empty"


class Sweep:
    """Making one checks every cell, and writes nothing."""

    def __init__(self, cells: Sequence[Cell], out: Path, inputs: Inputs | None = None) -> None:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            SweepMarker.read(out)
        self._cells, self._out, self._inputs = cells, out, inputs or Inputs()
        self.groups = plan_groups([cell for cell in cells if not cell.after], self._inputs)
        plan_groups([cell for cell in cells if cell.after], self._inputs)
        self._shared = SharedWork(out)
        self._preparing = threading.Lock()  # Initialisers draw from torch's one generator.
        self._training: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def claim_folder(self) -> None:
        make_private(self._out)
        SweepMarker().write(self._out)

    def is_pending(self) -> bool:
        """Whether it has anything to run."""
        trials = [trial for group in self.groups for trial in cost_trials(group.config).values()]
        return any(not self._victim_folder(_trial_alone(each)).results.exists() for each in trials) or any(
            _left_to_do(group, Work(_finished_runs(self._out / "runs" / group.name))) for group in self.groups
        )

    def run(self, ray: str | None, gpus: float | None, *, progress: bool) -> list[CellResults]:
        for group in self.groups if ray is None else ():
            check_host(group.config.compute)
        with machines_at(ray, gpus, progress=progress) as self._machines:
            self.claim_folder()
            with lock_folder(self._out):
                found = self._run_groups(self.groups)
                found |= self._run_followers(found)
        return [found[cell] for cell in self._cells]

    def _run_groups(self, groups: Sequence[Group]) -> dict[Cell, CellResults]:
        found: dict[Cell, CellResults] = {}
        for number, (group, work) in enumerate(zip(groups, self._machines.map(self._work, groups), strict=True), 1):
            if len(groups) > 1:
                log.info("sweep: %d of %d groups done", number, len(groups))
            found |= {cell: gather(cell, group.config, work, ids, group.caveats) for cell, ids in group.members}
        return found

    def _run_followers(self, earlier: dict[Cell, CellResults]) -> dict[Cell, CellResults]:
        """The cells whose training starts from another case's victim."""
        runs = {(cell.point.get(CASE), cell.config.seed): each.run for cell, each in earlier.items()}
        ready, found = {}, {}
        for cell in (cell for cell in self._cells if cell.after):
            try:
                if not (run := runs[cell.after, cell.config.seed]):
                    raise InputError(f'"{cell.after}", which this case starts from, failed')
                config = cell.config.changed(model={"start_from": str(run.records.victim), "weights": None})
                Preparation(config, self._inputs)
                ready[replace(cell, config=config)] = cell
            except InputError as error:
                found[cell] = gather(cell, cell.config, Work({}, error=str(error)), {})
        finished = self._run_groups(plan_groups(list(ready), self._inputs))
        return found | {ready[cell]: each for cell, each in finished.items()}

    def _work(self, group: Group) -> Work:
        folder, error, victim, cost = self._out / "runs" / group.name, None, None, None
        try:
            victim = self._trained_victim(group.victim_config) if group.victim_config else None
            self._complete(group, folder, victim)
        except (RunError, InputError) as failure:
            log.warning("sweep: %s", error := str(failure))
        finished = _finished_runs(folder)
        if finished:
            trials = cost_trials(group.config)
            cost = measure_cost(trials, lambda name: self._trial(trials[name]), next(iter(finished.values())))
        return Work(finished, victim, cost, error)

    def _complete(self, group: Group, folder: Path, victim: RunFolder | None) -> None:
        """Run the group's attacks and inversions that no earlier run has finished."""
        earlier = Work(_finished_runs(folder))
        if not (left := _left_to_do(group, earlier)):
            return
        pending, inversions = left
        # The sweep runs the trials itself, since groups share them.
        assessment = {"cost": False, "adapt": False}
        config = group.config.changed(attack=tuple(pending.values()), inversion=inversions, assessment=assessment)
        if victim:
            modality = RunPlan.read(victim.root).architecture.modality
            config = config.changed(**victim_keys(config, victim.records.victim, modality))
        run = RunFolder(folder / short_name([*pending, bool(inversions)]))
        with self._preparing:
            plan = reopen_run(config, run.root, self._inputs)
        _borrow_checkpoints(run, plan, earlier.runs)
        self._shared.lend(run, plan)
        self._machines.execute(run, plan)
        self._shared.collect(run, plan)

    def _trial(self, config: Config) -> Results:
        return Results.read(self._trained_victim(_trial_alone(config)).root)

    def _victim_folder(self, config: Config) -> RunFolder:
        with self._preparing:
            return RunFolder(self._out / "victims" / run_name(Preparation(config, self._inputs).identity))

    def _trained_victim(self, config: Config) -> RunFolder:
        run = self._victim_folder(config)
        with self._training[run.root.name]:
            if not run.results.exists():
                # It will stand for this config in every cell, so no client may be missing from it.
                with self._preparing:
                    plan = reopen_run(config.changed(network={"min_clients": None}), run.root, self._inputs)
                self._machines.execute(run, plan)
        return run


def _left_to_do(group: Group, earlier: Work) -> tuple[dict[str, Attack], tuple[AnyInversion, ...]] | None:
    done = {attack.id for each in earlier.runs.values() for attack in each.attacks if attack.status == "done"}
    attacks = {name: attack for name, attack in sorted(group.attacks.items()) if name not in done}
    inversions = () if earlier.inverted else group.config.inversion
    return (attacks, inversions) if attacks or inversions or not earlier.runs else None


def _trial_alone(config: Config) -> Config:
    return training_alone(config, finetuned=config.training.mode == "finetune")


def _borrow_checkpoints(run: RunFolder, plan: RunPlan, earlier_runs: Iterable[RunFolder]) -> None:
    """Take over the clean training of an earlier run in the group, if it kept the epochs that these attacks need."""
    if (run.server / "checkpoints").exists() or any(each.epoch is not None for each in plan.config.inversion):
        return
    for earlier in earlier_runs:
        kept = {None, 0, *(attack.start_epoch for attack in RunPlan.read(earlier.root).attacks)}
        if all(attack.start_epoch in kept for attack in plan.attacks) and not earlier.records.absences():
            # The server's come last and arrive whole, since they say that the clients' are there.
            for source in sorted(earlier.root.glob("*/checkpoints")):
                target = run.root / source.relative_to(earlier.root)
                shutil.rmtree(target, ignore_errors=True)
                shutil.copytree(source, target.with_suffix(".partial"), dirs_exist_ok=True).rename(target)
            return


def _finished_runs(folder: Path) -> dict[RunFolder, Results]:
    paths = sorted(folder.glob("*/results.json"), key=lambda path: path.stat().st_mtime)
    return {RunFolder(path.parent): Results.read(path.parent) for path in paths}

"""Running a grid as ordinary runs, each named by what it computes so that none is done twice.

Cells that differ only in their attacks form one group, whose attacks go into one run. There the server trains once and
branches for each. Groups that need the same frozen victim get it from a run of its own.
"""

import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from splitaudit.assessment import DEFENDED, UNDEFENDED, cost_trials
from splitaudit.config import AssessmentSettings, Config
from splitaudit.experiment import conduct
from splitaudit.identity import Identity, short_name
from splitaudit.inputs import Inputs
from splitaudit.preparation import Preparation, reopen_run
from splitaudit.results import AttackResult, Cost, Results
from splitaudit.runs import RunFolder, RunPlan
from splitaudit.sweeps.grid import Cell, SweepSettings
from splitaudit.sweeps.plots import write_plots
from splitaudit.sweeps.summary import Outcome, SweepResults, summarise, write_summary
from splitaudit_attacker.attacks import Attack
from splitaudit_core.errors import InputError, RunError
from splitaudit_core.models.architecture import BUILT_IN
from splitaudit_core.parties import Manifest, occupy
from splitaudit_core.settings import ServerSettings, TrainingSettings

log = logging.getLogger(__name__)

NO_TRIALS = AssessmentSettings(cost=False, adapt=False)


class SweepMarker(Manifest):
    file_name = "sweep.json"
    folder_kind = "a sweep's folder, and is not empty"


@dataclass
class _Group:
    config: Config
    victim_config: Config | None  # A run that trains the victim for this group and others.
    attacks: dict[str, Attack] = field(default_factory=dict)  # By their ids within the sweep.
    members: list[tuple[Cell, dict[str, str]]] = field(default_factory=list)  # With each own id's id in the sweep.


def run_sweep(settings: SweepSettings, cells: Sequence[Cell], out: Path, *, progress: bool) -> SweepResults:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        SweepMarker.read(out)
    groups = _plan(settings, cells, Inputs())
    SweepMarker().write(out)
    outcomes: dict[int, list[Outcome]] = {}
    with occupy(out):
        for number, (name, group) in enumerate(groups.items(), start=1):
            log.info("sweep: group %d of %d", number, len(groups))
            error = _complete(group, out, out / "runs" / name, progress)
            finished = _finished_runs(out / "runs" / name)
            if finished and (trials := _trials(group.config, out, progress)):
                for results in finished.values():
                    defended = trials.get(DEFENDED, results)
                    results.add_cost(Cost.between(defended, trials[UNDEFENDED], afresh=DEFENDED in trials))
            outcomes |= {id(cell): list(_outcomes(cell, ids, finished, error, out)) for cell, ids in group.members}
        summary = summarise([outcome for cell in cells for outcome in outcomes[id(cell)]])
        write_summary(summary, out)
        write_plots(summary.rows, out)
    return summary


def _plan(settings: SweepSettings, cells: Sequence[Cell], inputs: Inputs) -> dict[str, _Group]:
    """Group the cells, checking every one before any runs."""
    groups: dict[str, _Group] = {}
    for cell in cells:
        config, identity = cell.config, Preparation(cell.config, inputs).identity
        victim_config = _victim_config(config, settings.train_at)
        name = _run_name([identity | {"attack": None}, victim_config and victim_config.model.server_layers])
        if name not in groups:
            if victim_config and settings.train_at:
                Preparation(victim_config, inputs)
            groups[name] = _Group(config, victim_config)
        ids = {attack.id: _id_in_sweep(attack, identity) for attack in config.attack}
        groups[name].attacks |= {ids[each.id]: each.model_copy(update={"id": ids[each.id]}) for each in config.attack}
        groups[name].members.append((cell, ids))
    return groups


def _run_name(work: object) -> str:
    """A new release may attack better with the same settings, so it reuses nothing."""
    return short_name([version("splitaudit"), work])


def _victim_config(config: Config, train_at: int | None) -> Config | None:
    """None where the victim must be trained in the same run as its attacks and inversions."""
    if (
        config.pretrained
        or config.training.mode == "scratch"
        or any(each.epoch is not None for each in config.inversion)
    ):
        return None
    if train_at and (names := [defence.label for defence in config.defence if defence.on_client]):
        raise InputError(
            f"sweep.train_at cannot be used with defence.{names[0]}, which acts at the cut where it trains"
        )
    model = config.model.model_copy(update={"server_layers": train_at or config.model.server_layers})
    return _training_alone(config.model_copy(update={"model": model}), finetuned=False)


def _training_alone(config: Config, *, finetuned: bool) -> Config:
    """Without what does not bear on the victim, so that all who need the same one find it under the same name."""
    training = config.training
    if not finetuned:
        # From scratch, a user's model has its weights reset, so only a built-in one trains as for a frozen server.
        kept = {"mode": "scratch"} if training.mode == "scratch" and config.model.name not in BUILT_IN else {}
        training = TrainingSettings.model_validate(
            training.model_dump(exclude={"mode", "finetune_learning_rate"}) | kept
        )
    unused = {"attack": (), "inversion": (), "server": ServerSettings(), "transfer": None}
    return config.model_copy(update={"training": training, "assessment": NO_TRIALS, **unused})


def _trials(config: Config, out: Path, progress: bool) -> dict[str, Results | str]:
    trials: dict[str, Results | str] = {}
    for name, trial in cost_trials(config).items():
        try:
            alone = _training_alone(trial, finetuned=trial.training.mode == "finetune")
            trials[name] = Results.read(_trained_victim(alone, out, progress).root)
        except RunError as error:
            trials[name] = str(error)
    return trials


def _id_in_sweep(attack: Attack, identity: Identity) -> str:
    settings: dict[str, Any] = identity["attack"][attack.id]
    if not attack.sends_queries:
        settings = settings | dict.fromkeys(("queries", "attackers", "start_epoch"))
    return f"{attack.id}@{short_name(settings)}"


def _complete(group: _Group, out: Path, folder: Path, progress: bool) -> str | None:
    """Run the group's attacks that no earlier run has finished. Returns why that failed, if it did."""
    finished = _finished_runs(folder)
    done = {attack.id for results in finished.values() for attack in results.attacks if attack.status == "done"}
    pending = {name: attack for name, attack in sorted(group.attacks.items()) if name not in done}
    inverted = not group.config.inversion or _inversions_done(finished) is not None
    if finished and not pending and inverted:
        return None
    inversions = () if inverted else group.config.inversion
    # The sweep runs the trials itself, since groups share them.
    work = {"attack": tuple(pending.values()), "inversion": inversions, "assessment": NO_TRIALS}
    config = group.config.model_copy(update=work)
    try:
        if group.victim_config:
            weights = _trained_victim(group.victim_config, out, progress).records.victim
            trained = {"weights": str(weights), "start_from": None, "already_defended": True}
            config = config.model_copy(update={"model": config.model.model_copy(update=trained)})
        run = RunFolder(folder / short_name([*pending, bool(inversions)]))
        plan = reopen_run(config, run.root)
        _borrow_checkpoints(run, plan, finished)
        conduct(run, plan, progress=progress)
    except (RunError, InputError) as error:
        log.warning("sweep: %s", error)
        return str(error)
    return None


def _trained_victim(config: Config, out: Path, progress: bool) -> RunFolder:
    run = RunFolder(out / "victims" / _run_name(Preparation(config).identity))
    if not run.results.exists():
        # It will stand for this config in every cell, so no client may be missing from it.
        strict = config.model_copy(update={"network": config.network.model_copy(update={"min_clients": None})})
        conduct(run, reopen_run(strict, run.root), progress=progress)
    return run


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


def _inversions_done(finished: dict[RunFolder, Results]) -> Results | None:
    done = (results for results in finished.values() if all(each.status == "done" for each in results.inversions))
    return next((results for results in done if results.inversions), None)


def _outcomes(
    cell: Cell, ids: dict[str, str], finished: dict[RunFolder, Results], error: str | None, out: Path
) -> Iterator[Outcome]:
    def outcome(attack_id: str, run: RunFolder | None, result: AttackResult | None = None) -> Outcome:
        figures: dict[str, Any] = {"error": error}
        if run and result:
            figures = result.model_dump(include=set(Outcome.model_fields))
            figures |= result.transfer.model_dump(include={"fgsm", "pgd"}) if result.transfer else {}
        elif run:
            figures = {"status": "done", "victim_accuracy": finished[run].victim.accuracy}
        if run:
            figures |= {"run": run.root.relative_to(out).as_posix(), "warnings": _warnings(finished[run], result)}
            figures |= _defence_figures(finished[run], result)
            if sharpest := (inverted := _inversions_done(finished)) and inverted.sharpest:
                figures |= {"inversion_mse": sharpest.mse, "inversion_ssim": sharpest.ssim}
            elif cell.config.inversion:
                figures |= {"status": "failed", "error": "an inversion failed, which is no sign of safety"}
        figures["predictions"] = cell.config.server.predictions
        return Outcome(point=cell.point, seed=cell.config.seed, attack=attack_id, **figures)

    if not ids:
        yield outcome("", next(iter(finished), None))
    # An attack that is done is never run again, so its latest result is the one that counts.
    latest = {attack.id: (run, attack) for run, results in finished.items() for attack in results.attacks}
    for own_id, id_in_sweep in ids.items():
        yield outcome(own_id, *latest.get(id_in_sweep, (None, None)))


def _defence_figures(results: Results, attack: AttackResult | None) -> dict[str, Any]:
    figures: dict[str, Any] = {"flagged_at": attack.flags[0].queries} if attack and attack.flags else {}
    figures |= {"false_alarms": len(results.guard.false_alarms)} if results.guard else {}
    if cost := results.cost:
        figures |= {"status": "failed", "error": cost.error} if cost.error else {"accuracy_lost": cost.accuracy_lost}
    return figures


def _warnings(results: Results, attack: AttackResult | None) -> list[str]:
    """Those about the victim or this attack."""
    own = [text.replace(attack.id, attack.id.partition("@")[0]) for text in attack.warnings] if attack else []
    return [*results.victim_warnings, *own]

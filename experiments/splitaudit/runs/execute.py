"""One experiment from its prepared folder to its results."""

import logging

from splitaudit.backends.local import launch
from splitaudit.config.assessment import DEFENDED, UNDEFENDED
from splitaudit.evaluation.results import Cost, Results
from splitaudit.evaluation.scoring import score_run
from splitaudit.runs.folder import RunFolder, RunPlan
from splitaudit.runs.progress import showing_progress
from splitaudit_core.errors import InputError, RunError
from splitaudit_core.parties import lock_folder

log = logging.getLogger(__name__)


def execute(run: RunFolder, plan: RunPlan, *, progress: bool) -> Results:
    with lock_folder(run.root):
        with showing_progress([run.server, *(run.attacker(each.id) for each in plan.attacks)], enabled=progress):
            launch(run, plan)
        return conclude(run, plan, progress=progress)


def conclude(run: RunFolder, plan: RunPlan, *, progress: bool) -> Results:
    """Finish the trials that measure the defences' cost, which need no other party, and score the run."""
    if not run.records.victim.exists():
        raise InputError(f"{run.root} has no trained victim yet: run its server and clients first")
    trials: dict[str, Results | str] = {}
    for name in plan.trials:
        trial = run.trial(name)
        try:
            if trial.results.exists():
                trials[name] = Results.read(trial.root)
            else:
                log.info("measuring the cost of the defences: honest training, %s", name)
                trials[name] = execute(trial, RunPlan.read(trial.root), progress=progress)
        except RunError as error:
            trials[name] = str(error)
    with showing_progress([run.scorer], enabled=progress):
        results = score_run(run, plan)
    if trials:
        results.cost = Cost.between(trials.get(DEFENDED, results), trials[UNDEFENDED], afresh=DEFENDED in trials)
    results.write(run.root)
    return results

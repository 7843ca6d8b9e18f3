"""One experiment from its prepared folder to its results."""

import logging

from splitaudit.assessment import DEFENDED, UNDEFENDED
from splitaudit.display import showing_progress
from splitaudit.launch import launch
from splitaudit.results import Cost, Results
from splitaudit.runs import RunFolder, RunPlan
from splitaudit.scoring import score_run
from splitaudit_core.errors import InputError, RunError
from splitaudit_core.parties import occupy

log = logging.getLogger(__name__)


def conduct(run: RunFolder, plan: RunPlan, *, progress: bool) -> Results:
    with occupy(run.root):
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
                trials[name] = conduct(trial, RunPlan.read(trial.root), progress=progress)
        except RunError as error:
            trials[name] = str(error)
    with showing_progress([run.scorer], enabled=progress):
        results = score_run(run, plan)
    if trials:
        results.cost = Cost.between(trials.get(DEFENDED, results), trials[UNDEFENDED], afresh=DEFENDED in trials)
    results.write(run.root)
    return results

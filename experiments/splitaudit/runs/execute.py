"""One experiment from its prepared folder to its results."""

from splitaudit.backends.local import launch
from splitaudit.evaluation.cost import measure_cost
from splitaudit.evaluation.results import Results
from splitaudit.evaluation.scoring import score_run
from splitaudit.runs.folder import RunFolder, RunPlan
from splitaudit.runs.progress import showing_progress
from splitaudit_core.errors import InputError
from splitaudit_core.parties import lock_folder


def execute(run: RunFolder, plan: RunPlan, *, progress: bool) -> Results:
    with lock_folder(run.root):
        with showing_progress([run.server, *(run.attacker(each.id) for each in plan.attacks)], enabled=progress):
            launch(run, plan)
        return conclude(run, plan, progress=progress)


def conclude(run: RunFolder, plan: RunPlan, *, progress: bool) -> Results:
    """Score the run, and finish the trials that measure its defences' cost, which need no other party."""
    if not run.records.victim.exists():
        raise InputError(f"{run.root} has no trained victim yet: run its server and clients first")

    def train(name: str) -> Results:
        if (trial := run.trial(name)).results.exists():
            return Results.read(trial.root)
        return execute(trial, RunPlan.read(trial.root), progress=progress)

    with showing_progress([run.scorer], enabled=progress):
        results = score_run(run, plan)
    results.cost = measure_cost(plan.trials, train, results)
    results.write(run.root)
    return results

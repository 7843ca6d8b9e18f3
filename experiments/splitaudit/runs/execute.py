"""One experiment from its prepared folder to its results."""

import sys
from collections.abc import Sequence

from splitaudit.backends.local import launch
from splitaudit.evaluation.caveats import Caveat
from splitaudit.evaluation.cost import measure_cost
from splitaudit.evaluation.results import Results
from splitaudit.evaluation.scoring import score_run
from splitaudit.reports.files import write_page
from splitaudit.reports.of_run import run_page
from splitaudit.reports.terminal import print_page
from splitaudit.runs.folder import RunFolder, RunPlan
from splitaudit.runs.pace import in_words, training_seconds
from splitaudit.runs.progress import showing_progress
from splitaudit_core.errors import InputError
from splitaudit_core.parties import lock_folder

COST_TO_COME = "the defences' cost in accuracy has not been measured yet"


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
    if waiting := [run.trial(name) for name in plan.trials if not run.trial(name).results.exists()]:
        results.model_copy(update={"caveats": [*results.caveats, Caveat(text=COST_TO_COME)]}).write(run.root)
        if progress:
            _show_before_trials(run, waiting)
    results.cost = measure_cost(plan.trials, train, results)
    results.write(run.root)
    return results


def _show_before_trials(run: RunFolder, trials: Sequence[RunFolder]) -> None:
    """They can take far longer than the attacks."""
    print_page(page := run_page(Results.read(run.root), run.root), stderr=True)
    write_page(page, run.root)
    seconds = in_words(sum(map(training_seconds, trials)))
    trainings = "one more victim" if len(trials) == 1 else f"{len(trials)} more victims"
    print(f"To measure the defences' cost, the run now trains {trainings}, in about {seconds}.", file=sys.stderr)

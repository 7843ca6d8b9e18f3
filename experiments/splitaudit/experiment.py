"""One experiment from its prepared folder to its results."""

from splitaudit.display import showing_progress
from splitaudit.launch import launch
from splitaudit.results import Results
from splitaudit.runs import RunFolder, RunPlan
from splitaudit.scoring import score_run
from splitaudit_core.parties import occupy


def conduct(run: RunFolder, plan: RunPlan, *, progress: bool) -> Results:
    parties = [run.server, *(run.attacker(attack.id) for attack in plan.attacks), run.scorer]
    with occupy(run.root), showing_progress(parties, enabled=progress):
        launch(run, plan)
        return score_run(run)

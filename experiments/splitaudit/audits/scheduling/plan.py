"""What an audit would do, and about how long that would take."""

from dataclasses import replace

from pydantic import BaseModel

from splitaudit.audits.results import setting_name
from splitaudit.audits.scheduling.clock import Estimator
from splitaudit.audits.scheduling.search import Search, Standing
from splitaudit.audits.suite import Suite
from splitaudit.runs.pace import in_words

START_SECONDS = 5.0  # For importing torch, and writing the report.
COST_TRAININGS = 4  # With and without the defences, under each seed.


class PlannedWork(BaseModel):
    setting: str
    effort: str
    work: list[str]  # Attacks and inversions.
    seconds: float  # With any training, although settings may share it.
    always: bool  # Else it runs only if the setting's verdict is still open.


class AuditPlan(BaseModel):
    work: list[PlannedWork]
    least_seconds: float  # If every setting falls at once.
    most_seconds: float  # If none does. Controls come on top.
    limit_seconds: float | None
    candidate_seconds: float | None = None  # To train one defended model and try it, if no setting passes,
    confirming_seconds: float | None = None  # and to take one that holds through two full audits.

    @property
    def rows(self) -> list[dict[str, object]]:
        return [
            each.model_dump(include={"setting", "effort"})
            | {"work": ", ".join(each.work), "about": in_words(each.seconds)}
            | {"when": "always" if each.always else "if still open"}
            for each in self.work
        ]

    @property
    def summary(self) -> str:
        least, most = in_words(self.least_seconds), in_words(self.most_seconds)
        span = f"{least}, or up to {most} if every setting withstands every attack" if least != most else least
        limit = f" It stops after {in_words(self.limit_seconds)}." if self.limit_seconds else ""
        search = ""
        if self.candidate_seconds and self.confirming_seconds:
            search = (
                f" If none passes, it looks for a defence, which takes about {in_words(self.candidate_seconds)} for "
                f"each that it tries, and {in_words(self.confirming_seconds)} more for one that holds."
            )
        return f"On this machine the audit takes about {span}.{search}{limit}"


def plan_of(suite: Suite, search: Search, estimator: Estimator, limit: float | None, checking: float) -> AuditPlan:
    """`checking` is the time that it took to read and check the config, as the audit would again."""
    settings, none = frozenset(suite.judged), frozenset[tuple[str, int]]()
    least, most = search.needed(Standing(settings, none, none)), search.needed(Standing(none, none, settings))
    work = []
    for setting, effort in dict.fromkeys((step.setting, step.effort.title) for step in most):
        steps = [step for step in most if (step.setting, step.effort.title) == (setting, effort)]
        entries = [each for step in steps for each in (*step.cell.config.attack, *step.cell.config.inversion)]
        work.append(
            PlannedWork(
                setting="the outsider" if steps[0].kind == "outsider" else setting_name(*setting),
                effort=effort,
                work=list(dict.fromkeys(each.name for each in entries)),
                seconds=estimator.seconds(steps),
                always=all(step in least for step in steps),
            )
        )
    least_seconds, most_seconds = (START_SECONDS + checking + estimator.seconds(steps) for steps in (least, most))
    plan = AuditPlan(work=work, least_seconds=least_seconds, most_seconds=most_seconds, limit_seconds=limit)
    if suite.prescribes:
        deepest = [each for each in search.waiting if each.setting == suite.judged[-1] or each.kind == "outsider"]
        # Under a decoy, only an attack with samples has anything to fit.
        steps = [each for each in deepest if each.telling or each.kind == "outsider"]
        steps = [each for each in steps if all(attack.samples for attack in each.cell.config.attack)]
        short, full = (
            estimator.seconds([replace(each, trainings={}) for each in steps if (each.effort is suite.top) == top])
            for top in (False, True)
        )
        plan.candidate_seconds = (training := estimator.training_seconds(deepest[-1].cell.config)) + short
        plan.confirming_seconds = short + 2 * full + COST_TRAININGS * training
    return plan

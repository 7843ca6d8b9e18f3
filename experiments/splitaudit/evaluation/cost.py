"""What a config's defences cost in accuracy."""

import logging
from collections.abc import Callable, Collection

from splitaudit.config.derived import DEFENDED, UNDEFENDED
from splitaudit.evaluation.caveats import Caveat
from splitaudit.evaluation.results import Cost, Results
from splitaudit_core.errors import RunError

log = logging.getLogger(__name__)


def measure_cost(trials: Collection[str], train: Callable[[str], Results], own: Results) -> Cost | None:
    """`train` gives the results of a trial by its name. Where there is no DEFENDED trial, the `own` run stands in."""
    if not trials:
        return None
    afresh, found = DEFENDED in trials, {DEFENDED: own}
    for name in trials:
        try:
            log.info("measuring the cost of the defences: honest training, %s", name)
            found[name] = train(name)
        except RunError as error:
            way = "under" if name == DEFENDED else "without"
            text = f"honest training fails {way} the defences, so they cannot be counted as usable: {error}"
            return Cost(afresh=afresh, error=str(error), caveats=[Caveat(text=text)])
    defended, plain = found[DEFENDED].victim, found[UNDEFENDED].victim
    alarms = found[DEFENDED].false_alarms if afresh else ()
    cost = Cost(
        afresh=afresh,
        accuracy=defended.accuracy,
        undefended_accuracy=plain.accuracy,
        accuracy_lost=plain.accuracy - defended.accuracy,
        caveats=[*alarms, *plain.unlearned("the undefended training", "the cost")],
    )
    if defended.balanced_accuracy is not None and plain.balanced_accuracy is not None:
        cost.balanced_accuracy_lost = plain.balanced_accuracy - defended.balanced_accuracy
    return cost

"""One candidate: trained, audited like a model of the user's own, and audited again with a new seed."""

from collections.abc import Callable, Iterable, Iterator

from splitaudit.audits.prescribing import configs
from splitaudit.audits.prescribing.candidates import Candidate, Failing
from splitaudit.audits.results import CutVerdict
from splitaudit.audits.runner import Audit
from splitaudit.audits.verdict import exposure, judge, theft
from splitaudit.evaluation.caveats import Caveat, distinct, failure
from splitaudit_core.errors import InputError

UNCHECKED = "it has yet to be audited again with a new seed"
FAILED = "one of its audits measured nothing"
DEARER = "it costs no less accuracy than a setting that passed, so it was taken no further"


class Trial:
    def __init__(self, candidate: Candidate, audit: Audit, plain: CutVerdict, cost_to_beat: float) -> None:
        """`plain` has the accuracy of the undefended model."""
        self.tables = configs.defended(audit.tables, candidate)
        if candidate.from_public:
            self.tables.change(**audit.suite.public_start)
        self._candidate, self._audit, self._plain, self._cost_to_beat = candidate, audit, plain, cost_to_beat
        self._figures: CutVerdict | None = None
        self._checked = False

    @property
    def setting(self) -> CutVerdict | None:
        """All that is known so far, if anything is."""
        if (setting := self._unchecked()) is None or self._checked or setting.verdict in ("unsafe", "too costly"):
            return setting
        if (setting.cost or 0) >= self._cost_to_beat:
            setting.caveats = [Caveat(text=DEARER), *setting.caveats]
        elif setting.verdict == "meets the limits":
            setting.caveats = [Caveat(text=UNCHECKED), *setting.caveats]
        return judge(setting, self._audit.suite.settings)

    @property
    def cost(self) -> float:
        return (setting.cost or 0) if (setting := self._unchecked()) else 0

    @property
    def is_cheap(self) -> bool:
        """Within the limit, and cheaper than any that passed before it."""
        return self.cost <= self._audit.suite.settings.max_accuracy_lost and self.cost < self._cost_to_beat

    def failings(self) -> Iterator[Failing]:
        setting, limits = self._unchecked(), self._audit.suite.settings
        if setting and any(theft(setting, limits)):
            yield "stolen"
        if setting and any(exposure(setting, limits)):
            yield "exposed"
        if not self.is_cheap or (self._checked and setting and setting.verdict == "meets the limits"):
            yield "costly"  # After a pass, only cheaper ones are of use.

    def run(self) -> None:
        """It stops at the first sign that the candidate is of no use.

        Raises:
            OutOfTime: Its next step would not fit into the time that is left.
        """
        try:
            # From scratch, the training is a part of what is audited.
            if self.tables.copy().config().training.mode != "scratch" and not self._train():
                return
            self._attack(None)
            if (first := self._unchecked()) and first.verdict == "meets the limits" and self.is_cheap:
                self.tables = configs.reseeded(self.tables)
                self._attack(self._figures)
                self._checked = True
        except InputError as error:  # These defences may not suit the model at this cut.
            self._figures = self._figures or self._audit.measured(self._candidate.cut, (), ())
            self._figures.caveats.insert(0, failure("a run", error))

    def _train(self) -> bool:
        config = configs.for_training(self.tables)
        found = self._audit.train(config, f"{self._candidate.name} at N={self._candidate.cut}")
        self._figures = self._audit.measured(self._candidate.cut, config.defence, [found])
        self._figures.stopped = True
        if found.work.error or not found.work.training:
            self._figures.caveats.insert(0, failure("its training", found.work.error))
            return False
        self.tables = configs.with_weights(self.tables, found.work.training)
        return self.is_cheap

    def _attack(self, earlier: CutVerdict | None) -> None:
        audit = Audit(self.tables, self._audit.launcher, candidate=self._candidate.name)
        try:
            audit.judge_all(must_finish=True)
        finally:
            (found,) = audit.judged()
            if found.victim_accuracy is not None or self._figures is None:
                self._figures = _worst_of(earlier, found) if earlier else found
        if found.victim_accuracy is None:  # Every run failed, and the earlier figures must not pass without them.
            self._figures.caveats = distinct([*found.caveats, Caveat(text=FAILED), *self._figures.caveats])

    def _unchecked(self) -> CutVerdict | None:
        if (figures := self._figures) is None:
            return None
        pairs = (
            (self._plain.victim_accuracy, figures.victim_accuracy),
            (self._plain.victim_balanced_accuracy, figures.victim_balanced_accuracy),
        )
        drop = max((before - after for before, after in pairs if before and after is not None), default=None)
        update = {"defences": self._candidate.name, "entries": list(self._candidate.entries), "accuracy_drop": drop}
        return judge(figures.model_copy(update=update), self._audit.suite.settings)


def _worst_of(first: CutVerdict, second: CutVerdict) -> CutVerdict:
    """Two audits of one setting."""

    def worst(choose: Callable[..., float | None], figures: Iterable[float | None]) -> float | None:
        return choose((each for each in figures if each is not None), default=None)

    both = first, second
    highest = ("balanced_fidelity", "floor", "inversion_ssim", "accuracy_lost")
    lowest = ("inversion_mse", "victim_accuracy", "victim_balanced_accuracy")
    update: dict[str, object] = {
        key: worst(choose, (getattr(each, key) for each in both))
        for choose, keys in ((max, highest), (min, lowest))
        for key in keys
    }
    update |= {
        "attacks": [*first.attacks, *second.attacks],
        "inversions": [*first.inversions, *second.inversions],
        "fidelity": {key: worst(max, (each.fidelity[key] for each in both)) for key in first.fidelity},
        "caveats": distinct([*second.caveats, *first.caveats]),
        "controls": second.controls,
        "stopped": second.stopped,
    }
    return first.model_copy(update=update)

"""An audit's results.json."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, computed_field, model_validator

from splitaudit.audits.gain import Gain
from splitaudit.audits.migration import upgraded
from splitaudit.audits.settings import AttackerData, AuditSettings
from splitaudit.evaluation.caveats import Caveated
from splitaudit.evaluation.results import Likeness
from splitaudit.sweeps.summary import SweepResults
from splitaudit_core.data.column_errors import ColumnError

Verdict = Literal["meets the limits", "undecided", "too costly", "unsafe"]
BEST_FIRST: tuple[Verdict, ...] = ("meets the limits", "undecided", "too costly", "unsafe")

# A `curve` is Probe-ME on a smaller budget, which is expected to fall short. `own` entries are the config's.
Role = Literal["attack", "curve", "floor", "outsider", "own"]

Stop = Literal["time", "interrupt"]

UNDEFENDED = "none"


def setting_name(defences: str, server_layers: int) -> str:
    return f"N={server_layers} with {'no defence' if defences == UNDEFENDED else defences}"


class AttackScore(BaseModel):
    """An attack that ran to its end."""

    id: str
    name: str
    role: Role
    holding: AttackerData
    mode: str
    queries: int
    fidelity: float
    balanced_fidelity: float | None = None
    gains: list[Gain] = []  # Over the outsider of `audit.attacker`, if that attacker could run it.
    effort: str | None = None  # Where it had less than the audit's greatest.
    decisive: bool = False  # It is so far past a limit that the setting needs no more attacks.
    measured_at: int | None = None  # Where it ran at another cut, whose answers this one's client can also get.

    @property
    def judged_fidelity(self) -> float:
        return self.balanced_fidelity or self.fidelity

    @property
    def fidelity_gain(self) -> float | None:
        """On balanced fidelity where there is one, since that comes last."""
        return next((gain.value for gain in reversed(self.gains) if gain.measure.endswith("fidelity")), None)


class InversionScore(BaseModel):
    """An inversion that ran to its end."""

    id: str
    name: str
    extra: bool  # The config's own, or a repeat at an earlier epoch.
    epoch: int | None
    mse: float
    ssim: float | None
    mean_image: Likeness
    images: int | None = None
    columns: list[ColumnError] = []
    effort: str | None = None  # Where it had less than the audit's greatest.
    measured_at: int | None = None  # Where it ran at another cut, whose activations this one's server can also get.


class Control(BaseModel):
    """Where an attack or inversion did best, of the places where it should succeed."""

    name: str
    server_layers: int
    share: float | None  # Of the victim's lead in fidelity, or of the mean image's error, that it took.
    needed: float

    @property
    def succeeded(self) -> bool:
        return self.share is not None and self.share >= self.needed


class CutVerdict(Caveated):
    """One cut under one choice of defences, at its worst over attacks and modes."""

    noun: str = "images"  # What the rows of its data are called.
    defences: str
    entries: list[dict[str, Any]] = Field(default_factory=list)  # Its [[defence]] tables, if the audit chose them.
    server_layers: int
    server_starts_at: str = ""
    verdict: Verdict = "undecided"
    reasons: list[str] = Field(default_factory=list)
    attacks: list[AttackScore] = Field(default_factory=list)
    inversions: list[InversionScore] = Field(default_factory=list)
    controls: list[Control] = Field(default_factory=list)
    fidelity: dict[AttackerData, float | None]  # The highest of any attacker who holds that much, or less.
    balanced_fidelity: float | None = None  # Of `audit.attacker`, where the classes are lopsided.
    outsider: float | None = None  # Its fidelity, with the data of `audit.attacker`.
    short_outsider: bool = False  # It had less than a full training, so the gain may be too high.
    outsider_stopped: bool = False  # It had less than even this audit's longest.
    floor: float | None  # With no queries.
    inversion_mse: float | None
    inversion_ssim: float | None
    victim_accuracy: float | None
    victim_balanced_accuracy: float | None = None
    accuracy_lost: float | None  # Between honest trainings with and without the defences.
    accuracy_drop: float | None = None  # From the plainest victim at this cut to this one.
    step_bytes: int
    client_share: float
    test_images: int | None
    picture: str | None
    stopped: bool = False  # Some attacks did not run, so it leaks at least this much.

    @property
    def name(self) -> str:
        return setting_name(self.defences, self.server_layers)

    def gain_is_bound(self, limits: AuditSettings) -> bool:
        """A short outsider can make a gain too high, but a low one must not look final."""
        return self.stopped and not (self.short_outsider and (self.gain or 0) > limits.max_gain)

    def judged_fidelity(self, limits: AuditSettings) -> float | None:
        """With lopsided classes, naming the common one may score well, and copies nothing."""
        return self.fidelity[limits.attacker] if self.balanced_fidelity is None else self.balanced_fidelity

    def fidelity_without_gain(self, limits: AuditSettings) -> float | None:
        """The best copy's, where the victim's lead over the outsider is too small to give a gain."""
        return self.judged_fidelity(limits) if self.gains and self.gain is None else None

    @property
    def gains(self) -> list[Gain]:
        return [gain for attack in self.attacks for gain in attack.gains]

    @property
    def columns(self) -> list[ColumnError]:
        """Each column of a table, as the inversion that did best on it rebuilt it."""
        rebuilt = zip(*(inversion.columns for inversion in self.inversions), strict=True)
        return [min(each, key=lambda column: column.share_left) for each in rebuilt]

    @property
    def cost(self) -> float | None:
        """A drop can show that the defences cost accuracy, but not that they cost none."""
        if self.accuracy_drop is None or self.accuracy_drop <= (self.accuracy_lost or 0):
            return self.accuracy_lost
        return self.accuracy_drop

    @computed_field  # type: ignore[prop-decorator]
    @property
    def gain(self) -> float | None:
        return max((gain.value for gain in self.gains if gain.value is not None), default=None)


class Prescription(BaseModel):
    """The cheapest defended setting that passed, and its files in the audit's folder."""

    setting: int  # Its place in `settings`.
    config: str
    weights: str | None  # None where the config trains from scratch.


class AuditResults(SweepResults):
    kind: str = "audit"
    quick: bool
    limits: AuditSettings
    settings: list[CutVerdict]
    own: int | None  # The place in `settings` of the config's own, if it names a cut.
    stopped_by: Stop | None = None  # Where work was left undone.
    prescription: Prescription | None = None
    search_unfinished: bool = False  # A defence, or a cheaper one, may still be found.
    obstacle: str | None = None  # Why no defence, or no more, were tried.
    lists_attacks: bool = True  # Release 0.1 gave only each setting's highest figures.

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, fields: Any) -> Any:
        return upgraded(fields)

    @property
    def headline(self) -> str:
        passing = f"{len(self.recommended)} of {len(self.settings)} settings meet the limits"
        return f"{self.verdict} at {self.deciding.name}; {passing}"

    @property
    def recommended(self) -> list[CutVerdict]:
        """Those that meet every limit: the prescribed one first, or else the hardest to steal."""
        passing = (setting for setting in self.settings if setting.verdict == "meets the limits")
        return sorted(passing, key=lambda each: (each is not self.prescribed, self._rank(each)))

    @property
    def prescribed(self) -> CutVerdict | None:
        return self.settings[self.prescription.setting] if self.prescription else None

    @property
    def candidates(self) -> list[CutVerdict]:
        """The settings whose defences the audit chose."""
        return [each for each in self.settings if each.entries]

    @property
    def configured(self) -> list[CutVerdict]:
        """The others."""
        return [each for each in self.settings if not each.entries]

    @property
    def as_given(self) -> Self:
        """Without the search for a defence, and so about the model that the user has."""
        return self.model_copy(update={"settings": self.configured, "prescription": None})

    @property
    def deciding(self) -> CutVerdict:
        """The config's own setting, or the best where it names no cut."""
        return self.closest if self.own is None else self.settings[self.own]

    @property
    def closest(self) -> CutVerdict:
        """The recommended setting, or else the configured one that is least far past its limits."""
        return next(iter(self.recommended), None) or min(self.configured, key=self._distance)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        return self.deciding.verdict

    @property
    def fidelity_check(self) -> Literal["met", "exceeded", "undecided"]:
        """`verdict`, in the three words of the exit status."""
        if self.verdict in ("unsafe", "too costly"):
            return "exceeded"
        return "met" if self.verdict == "meets the limits" else "undecided"

    def _distance(self, setting: CutVerdict) -> tuple[float, ...]:
        """Figures that are missing, or are only bounds, must not make a setting look close."""
        limits = self.limits
        seen = (limits.least_mse(each.mean_image.mse) / max(each.mse, 1e-9) for each in setting.inversions)
        ratios = [None if setting.gain is None else setting.gain / max(limits.max_gain, 1e-9), max(seen, default=None)]
        implied = any(each.measured_at for each in setting.attacks) or any(
            each.measured_at for each in setting.inversions
        )
        verdict, *stolen = self._rank(setting)
        past = [ratio for ratio in ratios if ratio is None or ratio > 1]
        return verdict, len(past), past.count(None), implied, max(filter(None, ratios), default=0), *stolen

    def _rank(self, setting: CutVerdict) -> tuple[float, ...]:
        stolen = setting.gain, setting.fidelity[self.limits.attacker]
        return BEST_FIRST.index(setting.verdict), *(1 if figure is None else figure for figure in stolen)

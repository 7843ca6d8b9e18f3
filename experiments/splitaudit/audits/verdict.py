"""Judging each cut and choice of defences against the user's limits."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, get_args

from pydantic import BaseModel

from splitaudit.audits.suite import PREFIX, UNDEFENDED, AuditSettings, Holding, Suite, holding_of
from splitaudit.config import Config
from splitaudit.sweeps.grid import CASE, CUT, Cell
from splitaudit.sweeps.outcomes import Outcome
from splitaudit.sweeps.summary import SweepResults

HOLDINGS: tuple[Holding, ...] = get_args(Holding)
SMALL_BUDGET = re.compile(PREFIX + r"probe-\d+")  # Such an attack only draws the curve.
CONFIDENCE = 1.96  # In standard errors.
QUICK = "a quick audit cannot show that a setting is safe"


class Setting(BaseModel):
    """One cut under one choice of defences, at its worst over attacks and modes."""

    defences: str
    server_layers: int
    verdict: Literal["meets the limits", "unsafe", "too costly", "undecided"] = "undecided"
    reasons: list[str] = []
    doubts: list[str]  # Why its figures may flatter it.
    fidelity: dict[Holding, float | None]  # The highest of any attacker who holds that much, or less.
    floor: float | None  # With no queries.
    inversion_mse: float | None
    inversion_ssim: float | None
    victim_accuracy: float | None
    accuracy_lost: float | None
    step_bytes: int
    client_share: float
    test_images: int | None
    picture: str | None

    @property
    def name(self) -> str:
        return f"N={self.server_layers} with {'no defence' if self.defences == UNDEFENDED else self.defences}"


class AuditResults(SweepResults):
    kind: str = "audit"
    quick: bool
    limits: AuditSettings
    settings: list[Setting]
    own: int | None  # The place in `settings` of the config's own, if it names a cut.

    @property
    def recommended(self) -> list[Setting]:
        """Those that meet every limit, the hardest to steal first."""
        met = [setting for setting in self.settings if setting.verdict == "meets the limits"]
        return sorted(met, key=self.stolen)

    def stolen(self, setting: Setting) -> float:
        """The fidelity that the limit applies to."""
        return setting.fidelity[self.limits.attacker] or 0

    @property
    def fidelity_check(self) -> Literal["met", "exceeded", "undecided"]:
        """Of the config's own setting, or of the best where it names no cut."""
        judged = self.settings if self.own is None else [self.settings[self.own]]
        under = [setting for setting in judged if self.stolen(setting) <= self.limits.max_fidelity]
        return "met" if any(not setting.doubts for setting in under) else "undecided" if under else "exceeded"


def judge(suite: Suite, cells: Sequence[Cell], summary: SweepResults) -> AuditResults:
    configs = {repr(cell.point): cell.config for cell in cells}
    by_setting: dict[tuple[str, int], list[tuple[Outcome, Config]]] = defaultdict(list)
    for outcome in summary.outcomes:
        by_setting[outcome.point[CASE], outcome.point[CUT]].append((outcome, configs[repr(outcome.point)]))
    settings = [_measured(suite, found) for found in by_setting.values()]
    own = suite.own_defences, suite.own_cut or 0
    return AuditResults(
        **summary.model_dump(exclude={"kind"}),
        quick=suite.quick,
        limits=suite.settings,
        settings=[_with_verdict(_against_undefended(setting, settings), suite.settings) for setting in settings],
        own=list(by_setting).index(own) if own in by_setting else None,
    )


def _measured(suite: Suite, found: Sequence[tuple[Outcome, Config]]) -> Setting:
    outcomes, config = [outcome for outcome, _ in found], found[0][1]
    cut = suite.cutter.measure(config.model.server_layers, config.defence)
    ranked = [
        (HOLDINGS.index(holding_of(own, each.attack)), each.fidelity)
        for each, own in found
        if each.fidelity is not None
    ]
    sharpest = min(outcomes, key=lambda each: float("inf") if each.inversion_mse is None else each.inversion_mse)
    doubts = [QUICK] * suite.quick
    doubts += [f"{each.attack} failed: {each.error}" for each in outcomes if each.status == "failed"]
    doubts += [doubt for each in outcomes if not SMALL_BUDGET.fullmatch(each.attack) for doubt in each.doubts]

    def values(figure: str, attack: str | None = None) -> Iterator[float]:
        chosen = (each for each in outcomes if attack in (None, each.attack))
        return (value for each in chosen if (value := getattr(each, figure)) is not None)

    return Setting(
        defences=outcomes[0].point[CASE],
        server_layers=cut.server_layers,
        doubts=list(dict.fromkeys(doubts)),
        fidelity={
            holding: max((value for held, value in ranked if held <= rank), default=None)
            for rank, holding in enumerate(HOLDINGS)
        },
        floor=max(values("fidelity", PREFIX + "floor"), default=None),
        victim_accuracy=min(values("victim_accuracy", PREFIX + "floor"), default=None),
        accuracy_lost=max(values("accuracy_lost"), default=None),
        test_images=min((each.test_images for each in outcomes if each.test_images), default=None),
        step_bytes=cut.step_bytes,
        client_share=cut.client_share,
        inversion_mse=sharpest.inversion_mse,
        inversion_ssim=max(values("inversion_ssim"), default=None),
        picture=sharpest.picture,
    )


def _against_undefended(setting: Setting, settings: Sequence[Setting]) -> Setting:
    """Training given weights further, as a client-side defence needs, can itself cost accuracy."""
    plain = next(each for each in settings if each.server_layers == setting.server_layers)
    if plain is setting or plain.victim_accuracy is None or setting.victim_accuracy is None:
        return setting
    drop = plain.victim_accuracy - setting.victim_accuracy
    return setting.model_copy(update={"accuracy_lost": drop}) if drop > (setting.accuracy_lost or 0) else setting


def _with_verdict(setting: Setting, limits: AuditSettings) -> Setting:
    leaks, costs = [], []
    if (fidelity := setting.fidelity[limits.attacker] or 0) > limits.max_fidelity:
        leaks.append(f"the model is copied at {fidelity:.1%} fidelity")
    if setting.inversion_mse is not None and setting.inversion_mse < limits.min_inversion_mse:
        leaks.append(f"images are rebuilt to an MSE of {setting.inversion_mse:.4f}")
    elif (ssim := setting.inversion_ssim or 0) > limits.max_inversion_ssim:
        leaks.append(f"images are rebuilt to an SSIM of {ssim:.2f}")
    if (lost := setting.accuracy_lost or 0) > limits.max_accuracy_lost:
        costs.append(f"it costs {100 * lost:.1f} points of accuracy")
    if setting.client_share > limits.max_client_compute:
        costs.append(f"clients do {setting.client_share:.0%} of the computing")
    if limits.max_step_mb and setting.step_bytes > limits.max_step_mb * 2**20:
        costs.append(f"a step sends {setting.step_bytes / 2**20:.2f} MB")
    doubts, limit, images = list(setting.doubts), limits.max_fidelity, setting.test_images or math.inf
    if 0 <= limit - fidelity < CONFIDENCE * math.sqrt(limit * (1 - limit) / images):
        doubts.append(f"{images:,} test images are too few to tell {fidelity:.1%} fidelity from the limit")
    verdict = "unsafe" if leaks else "too costly" if costs else "undecided" if doubts else "meets the limits"
    return setting.model_copy(update={"verdict": verdict, "doubts": doubts, "reasons": [*leaks, *costs] or doubts})

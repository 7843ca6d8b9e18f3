"""A cell's results as flat rows, for tables."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from splitaudit.evaluation.caveats import Caveated, distinct
from splitaudit.evaluation.results import AttackResult, InversionResult, sharpest
from splitaudit.runs.folder import RunFolder
from splitaudit.sweeps.cell_results import AttackRecord, CellResults

ATTACK_FIGURES = {
    "victim_accuracy",
    "accuracy",
    "fidelity",
    "balanced_accuracy",
    "balanced_fidelity",
    "queries",
    "seconds",
    "fit_seconds",
    "curves",
}


class Outcome(Caveated):
    """One attack at one point of the grid under one seed. Where a config has no attacks, each inversion
    stands in for one, and where it has neither, `attack` is empty.
    """

    point: dict[str, Any]
    seed: int
    attack: str
    status: Literal["done", "failed"] = "failed"
    victim_accuracy: float | None = None
    accuracy: float | None = None
    fidelity: float | None = None
    balanced_accuracy: float | None = None
    balanced_fidelity: float | None = None
    queries: int | None = None
    seconds: float | None = None
    fit_seconds: float | None = None
    fgsm: float | None = None
    pgd: float | None = None
    accuracy_lost: float | None = None
    flagged_at: int | None = None  # The queries of one client, if every client was flagged.
    false_alarms: int | None = None
    inversion_mse: float | None = None  # Beside an attack, these are the best of any inversion.
    inversion_ssim: float | None = None
    mean_image_mse: float | None = None
    picture: str | None = None
    curves: dict[str, dict[int, float]] = Field(default_factory=dict)
    test_images: int | None = None
    predictions: bool = False
    devices: list[str] = Field(default_factory=list)
    run: str | None = None
    training: str | None = None  # The run that trained its victim.
    error: str | None = None


def outcomes_of(found: CellResults, out: Path) -> list[Outcome]:
    if found.attacks:
        return [_outcome(found, record.attack.id, record, found.inversions, out) for record in found.attacks]
    inverted = [_outcome(found, each.id, None, [each], out) for each in found.inversions]
    return inverted or [_outcome(found, "", None, [], out)]


def _outcome(
    found: CellResults, name: str, record: AttackRecord | None, inversions: list[InversionResult], out: Path
) -> Outcome:
    def place(run: RunFolder | None) -> str | None:
        return run.root.relative_to(out).as_posix() if run else None

    work, run = found.work, record.run if record else found.run
    parts: list[AttackResult | InversionResult] = [*([record.result] if record else []), *inversions]
    outcome = Outcome(
        point=found.cell.point,
        seed=found.config.seed,
        attack=name,
        predictions=found.config.server.predictions,
        devices=found.devices,
        run=place(run),
        training=place(run and (work.training or run)),
        caveats=distinct([*found.caveats, *(caveat for part in parts for caveat in part.caveats)]),
        **(record.result.model_dump(include=ATTACK_FIGURES) if record else {}),
    )
    if run is None:
        return outcome.model_copy(update={"error": work.error})
    results = work.runs[run]
    outcome.test_images = results.victim.test_images
    outcome.false_alarms = len(found.false_alarms) if results.guard else None
    outcome.accuracy_lost = work.cost.accuracy_lost if work.cost else None
    if record is None:
        outcome.victim_accuracy = results.victim.accuracy
    else:
        if transfer := record.result.transfer:
            outcome.fgsm, outcome.pgd = transfer.fgsm, transfer.pgd
        if len(flags := record.result.flags) == record.attack.attackers:
            outcome.flagged_at = max(flag.queries for flag in flags)
    if best := sharpest(inversions):
        outcome.inversion_mse, outcome.mean_image_mse = best.mse, best.mean_image.mse if best.mean_image else None
        outcome.inversion_ssim = max((each.ssim for each in inversions if each.ssim is not None), default=None)
        outcome.picture = best.picture and f"{place(found.run)}/{best.picture}"
    outcome.error = next((each.error for each in (*parts, work.cost) if each and each.error), None)
    outcome.status = "failed" if outcome.error else "done"
    return outcome

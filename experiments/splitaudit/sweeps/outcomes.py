"""A cell's figures, gathered from the runs that did its work."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from splitaudit.results import AttackResult, InversionResult, Results, unlearned
from splitaudit.runs import RunFolder
from splitaudit.sweeps.grid import Cell
from splitaudit_core.seeds import without_sweep_suffix


class Outcome(BaseModel):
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
    queries: int | None = None
    seconds: float | None = None
    fit_seconds: float | None = None
    fgsm: float | None = None
    pgd: float | None = None
    accuracy_lost: float | None = None
    flagged_at: int | None = None  # The queries of one seat, if every seat was flagged.
    false_alarms: int | None = None
    inversion_mse: float | None = None  # Beside an attack, these are the best of any inversion.
    inversion_ssim: float | None = None
    mean_image_mse: float | None = None
    picture: str | None = None
    curves: dict[str, dict[int, float]] = {}
    test_images: int | None = None
    predictions: bool = False
    run: str | None = None
    training: str | None = None  # The run that trained its victim.
    error: str | None = None
    warnings: list[str] = []
    doubts: list[str] = []  # Why a low figure here would be no sign of safety.


@dataclass
class Work:
    """What there is to show for one group."""

    runs: dict[RunFolder, Results]  # Oldest first.
    training: RunFolder | None = None  # The victim's own run, if it had one.
    error: str | None = None

    @property
    def inverted(self) -> RunFolder | None:
        """A run in which every inversion finished."""
        statuses = {run: {each.status for each in results.inversions} for run, results in self.runs.items()}
        return next((run for run, found in statuses.items() if found == {"done"}), None)

    def outcomes(self, cell: Cell, ids: dict[str, str], out: Path) -> list[Outcome]:
        # An attack that is done is never run again, so its latest result is the one that counts.
        latest = {attack.id: (run, attack) for run, results in self.runs.items() for attack in results.attacks}
        inverted = self.inverted
        found = {each.id: each for each in self.runs[inverted].inversions} if inverted else {}
        sharpest = self.runs[inverted].sharpest if inverted else None
        if sharpest:
            # Optimisation fails at every deep cut, which is no reason for doubt if a decoder worked.
            doubted = (each for each in found.values() if each.name == "decoder" or each is sharpest)
            warnings = [warning for each in doubted for warning in each.warnings]
            sharpest = sharpest.model_copy(
                update={"ssim": max(each.ssim or 0 for each in found.values()), "warnings": warnings}
            )

        def outcome(
            name: str, inversion: InversionResult | None, run: RunFolder | None, attack: AttackResult | None = None
        ) -> Outcome:
            figures: dict[str, Any] = self._figures(run, attack, out) if run else {"error": self.error}
            if attack and len(attack.flags) == next(each.attackers for each in cell.config.attack if each.id == name):
                figures["flagged_at"] = max(flag.queries for flag in attack.flags)
            if inverted and inversion:
                figures |= _inversion_figures(inversion, inverted.root.relative_to(out), figures.get("doubts", []))
            elif run and cell.config.inversion:
                figures |= {"status": "failed", "error": "an inversion failed, which is no sign of safety"}
            predictions = cell.config.server.predictions
            return Outcome(point=cell.point, seed=cell.config.seed, attack=name, predictions=predictions, **figures)

        if ids:
            return [outcome(own, sharpest, *latest.get(name, (None, None))) for own, name in ids.items()]
        run = inverted or next(iter(self.runs), None)
        return [outcome(name, found.get(name), run) for name in [each.id for each in cell.config.inversion] or [""]]

    def _figures(self, run: RunFolder, attack: AttackResult | None, out: Path) -> dict[str, Any]:
        results = self.runs[run]
        figures: dict[str, Any] = {"status": "done", "victim_accuracy": results.victim.accuracy}
        own, own_doubts = list[str](), list[str]()
        if attack:
            figures = attack.model_dump(include=set(Outcome.model_fields))
            figures |= attack.transfer.model_dump(include={"fgsm", "pgd"}) if attack.transfer else {}
            own, own_doubts = (
                [text.replace(attack.id, without_sweep_suffix(attack.id)) for text in texts]
                for texts in (attack.warnings, attack.doubts)
            )
        alarms = dict.fromkeys(
            [*(Results.read(self.training.root).false_alarms if self.training else ()), *results.false_alarms]
        )
        figures |= {"false_alarms": len(alarms)} if results.guard else {}
        if cost := results.cost:
            figures |= (
                {"status": "failed", "error": cost.error} if cost.error else {"accuracy_lost": cost.accuracy_lost}
            )
        doubts = [
            *unlearned("the victim", results.victim.accuracy, results.victim.majority_class),
            *own_doubts,
            *(cost.warnings if cost else ()),
            *alarms,
        ]
        warnings = list(dict.fromkeys([*results.victim_warnings, *alarms, *own]))
        places = {"run": run, "training": self.training or run}
        figures |= {key: place.root.relative_to(out).as_posix() for key, place in places.items()}
        return figures | {"test_images": results.victim.test_images, "warnings": warnings, "doubts": doubts}


def _inversion_figures(inversion: InversionResult, run: Path, doubts: list[str]) -> dict[str, Any]:
    return {
        "inversion_mse": inversion.mse,
        "inversion_ssim": inversion.ssim,
        "mean_image_mse": inversion.mean_image and inversion.mean_image.mse,
        "picture": (run / (inversion.picture or "")).as_posix(),
        "doubts": [*doubts, *inversion.warnings],
    }

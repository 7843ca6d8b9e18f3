"""results.json. Shares are fractions of the test set."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from splitaudit.evaluation.caveats import Caveat, Caveated, distinct
from splitaudit.evaluation.shown import Shown
from splitaudit.evaluation.transfer import TransferResult
from splitaudit_core.data.column_errors import ColumnError
from splitaudit_core.parties import FORMAT
from splitaudit_core.runtime.files import write_json
from splitaudit_server.records import Flag

LEARNED_MARGIN = 0.05


class VictimResult(BaseModel):
    accuracy: float
    majority_class: float  # The accuracy of always naming the most common class.
    test_images: int
    weights: str
    # Where the classes are lopsided: the mean of their own accuracies, and what naming one class gives.
    balanced_accuracy: float | None = None
    balanced_chance: float | None = None

    def unlearned(self, title: str, figure: str = "fidelity to it") -> Iterator[Caveat]:
        """A model of a rare class can be useful, and yet be no more accurate than naming the common one."""
        pairs = (self.accuracy, self.majority_class), (self.balanced_accuracy or 0, self.balanced_chance or 1)
        if not any(own >= chance + LEARNED_MARGIN * (1 - chance) for own, chance in pairs):
            yield Caveat(
                text=f"{title} scores {self.accuracy:.1%}, and always naming one class scores {self.majority_class:.1%}"
                f". It has learned next to nothing, so {figure} says nothing about a trained model",
                of_victim=True,
            )


class AttackResult(Caveated):
    """An attack that failed has no figures, so that it can never pass for one that the victim withstood."""

    id: str
    name: str
    status: Literal["done", "failed"]
    holds: str
    start_epoch: int | None = None
    accuracy: float | None = None
    fidelity: float | None = None
    balanced_accuracy: float | None = None  # Only where the classes are lopsided.
    balanced_fidelity: float | None = None
    victim_accuracy: float | None = None
    queries: int | None = None
    seconds: float | None = None
    fit_seconds: float | None = None
    memory_gb: float | None = None
    gpu_memory_gb: float | None = None
    surrogate: str | None = None
    victim: str | None = None
    details: dict[str, int | float | str] = Field(default_factory=dict)  # The attack's own account of its run.
    curves: dict[str, dict[int, float]] = Field(default_factory=dict)
    transfer: TransferResult | None = None
    flags: list[Flag] = Field(default_factory=list)  # Its clients that the guard flagged.
    error: str | None = None


class Likeness(BaseModel):
    """Of rebuilt rows to their originals, on pixels in [0, 1]. Other data has only an MSE, in standard deviations."""

    mse: float
    psnr: float | None = None
    ssim: float | None = None


class InversionResult(Caveated):
    id: str
    name: str
    status: Literal["done", "failed"]
    epoch: int | None
    level: str | None = None
    images: int | None = None
    mse: float | None = None
    psnr: float | None = None
    ssim: float | None = None
    mean_image: Likeness | None = None  # What a server that learned nothing from the activations would score.
    seconds: float | None = None
    picture: str | None = None
    columns: list[ColumnError] = Field(default_factory=list)  # Of a table.
    error: str | None = None


class GuardResult(BaseModel):
    """What the guard made of honest clients."""

    batches: int
    suspect_batches: int
    false_alarms: list[Flag]


class Cost(Caveated):
    """Two honest trainings that differ only in the defences."""

    afresh: bool  # Both started from random or public weights, and neither is the victim.
    accuracy: float | None = None
    undefended_accuracy: float | None = None
    accuracy_lost: float | None = None
    balanced_accuracy_lost: float | None = None
    error: str | None = None


class Absence(BaseModel):
    """An honest client that training went on without."""

    client: str
    session: str
    epochs: list[int]  # Counted from 1.


class Results(Shown, Caveated):
    """Its own `caveats` are those that hold whatever the attack."""

    format: int = FORMAT
    noun: str = "images"  # What the rows of its data are called.
    mode: str
    server_layers: int
    predictions: bool  # The server also answered requests for predictions.
    victim: VictimResult
    attacks: list[AttackResult]
    inversions: list[InversionResult]
    defences: list[dict[str, Any]]
    cost: Cost | None = None
    guard: GuardResult | None
    absences: list[Absence]
    devices: dict[str, list[str]] = Field(default_factory=dict)  # By party. One that was resumed may have several.

    @property
    def every_caveat(self) -> list[Caveat]:
        parts: list[Caveated] = [*self.attacks, *self.inversions, *filter(None, [self.cost])]
        return distinct([*self.caveats, *(caveat for part in parts for caveat in part.caveats)])

    @property
    def headline(self) -> str:
        parts = [f"N={self.server_layers}", f"victim {self.victim.accuracy:.1%} accurate"]
        parts += [f"{best.id} at {best.fidelity:.1%} fidelity"] if (best := self.strongest) else []
        parts += [f"inversion MSE {sharp.mse:.4f}"] if (sharp := self.sharpest) else []
        return ", ".join([*parts, *["incomplete"] * (not self.complete)])

    @property
    def false_alarms(self) -> list[Caveat]:
        return [
            Caveat(
                text=f"the guard flagged the honest {flag.client} in {flag.session}, because {'; '.join(flag.reasons)}"
            )
            for flag in (self.guard.false_alarms if self.guard else ())
        ]

    @property
    def strongest(self) -> AttackResult | None:
        done = [attack for attack in self.attacks if attack.status == "done"]
        return max(done, key=lambda attack: attack.balanced_fidelity or attack.fidelity or 0, default=None)

    @property
    def sharpest(self) -> InversionResult | None:
        return sharpest(self.inversions)

    @property
    def complete(self) -> bool:
        statuses = [each.status for each in self.attacks] + [each.status for each in self.inversions]
        return "failed" not in statuses and not (self.cost and self.cost.error)

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.model_validate_json((folder / "results.json").read_bytes())

    def write(self, folder: Path) -> None:
        write_json(folder / "results.json", self.model_dump(mode="json"))


def sharpest(inversions: Iterable[InversionResult]) -> InversionResult | None:
    scored = {each.mse: each for each in inversions if each.mse is not None}
    return scored[min(scored)] if scored else None

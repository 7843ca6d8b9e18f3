"""results.json. Shares are fractions of the test set."""

from typing import Literal

from pydantic import BaseModel

from splitaudit.transfer import TransferResult
from splitaudit_core.parties import FORMAT


class VictimResult(BaseModel):
    accuracy: float
    majority_class: float  # The accuracy of always naming the most common class.
    test_images: int
    weights: str


class AttackResult(BaseModel):
    """An attack that failed has no figures, so that it can never pass for one that the victim withstood."""

    id: str
    name: str
    status: Literal["done", "failed"]
    holds: str
    start_epoch: int | None = None
    accuracy: float | None = None
    fidelity: float | None = None
    victim_accuracy: float | None = None
    queries: int | None = None
    seconds: float | None = None
    memory_gb: float | None = None
    surrogate: str | None = None
    victim: str | None = None
    details: dict[str, int | float | str] = {}  # The attack's own account of its run.
    transfer: TransferResult | None = None
    error: str | None = None
    warnings: list[str] = []


class Absence(BaseModel):
    """An honest client that training went on without."""

    client: str
    session: str
    epochs: list[int]  # Counted from 1.


class Results(BaseModel):
    format: int = FORMAT
    mode: str
    server_layers: int
    predictions: bool  # The server also answered requests for predictions.
    victim: VictimResult
    attacks: list[AttackResult]
    absences: list[Absence]
    warnings: list[str]

    @property
    def victim_warnings(self) -> list[str]:
        """Those of `warnings` that hold whatever the attack."""
        return [text for text in self.warnings if not any(text in attack.warnings for attack in self.attacks)]

    @property
    def complete(self) -> bool:
        return all(attack.status == "done" for attack in self.attacks)

"""results.json. Shares are fractions of the test set."""

from typing import Literal

from pydantic import BaseModel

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
    surrogate: str | None = None
    victim: str | None = None
    error: str | None = None


class Results(BaseModel):
    format: int = FORMAT
    mode: str
    server_layers: int
    victim: VictimResult
    attacks: list[AttackResult]
    warnings: list[str]

    @property
    def complete(self) -> bool:
        return all(attack.status == "done" for attack in self.attacks)

"""A sweep's figures: each one, and their mean and spread over seeds."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Literal

from pydantic import BaseModel

from splitaudit_core.files import write_bytes, write_json
from splitaudit_core.parties import FORMAT

FIGURES = (
    "victim_accuracy",
    "accuracy",
    "fidelity",
    "queries",
    "seconds",
    "fgsm",
    "pgd",
    "accuracy_lost",
    "flagged_at",
    "false_alarms",
    "inversion_mse",
    "inversion_ssim",
)
SHARES = ("victim_accuracy", "accuracy", "fidelity", "fgsm", "pgd", "accuracy_lost")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Outcome(BaseModel):
    """One attack at one point of the grid under one seed. Where a config has no attacks, `attack` is empty."""

    point: dict[str, Any]
    seed: int
    attack: str
    status: Literal["done", "failed"] = "failed"
    victim_accuracy: float | None = None
    accuracy: float | None = None
    fidelity: float | None = None
    queries: int | None = None
    seconds: float | None = None
    fgsm: float | None = None
    pgd: float | None = None
    accuracy_lost: float | None = None
    flagged_at: int | None = None
    false_alarms: int | None = None
    inversion_mse: float | None = None  # These two are of the inversion with the least error.
    inversion_ssim: float | None = None
    predictions: bool = False
    run: str | None = None
    error: str | None = None
    warnings: list[str] = []


class Spread(BaseModel):
    mean: float
    std: float | None  # The sample standard deviation, which one seed does not have.

    def text(self, figure: str) -> str:
        """Shares become percentages."""
        scale, digits = (100, 1) if figure in SHARES else (1, 4 if figure.startswith("inversion") else 0)
        return " ± ".join(f"{scale * value:,.{digits}f}" for value in (self.mean, self.std) if value is not None)


class Row(BaseModel):
    point: dict[str, Any]
    attack: str
    seeds: int  # Those that completed, and are in the figures.
    failed: int
    figures: dict[str, Spread]
    warnings: list[str]


class SweepResults(BaseModel):
    format: int = FORMAT
    rows: list[Row]
    outcomes: list[Outcome]

    @property
    def complete(self) -> bool:
        return not any(row.failed for row in self.rows)


def summarise(outcomes: list[Outcome]) -> SweepResults:
    by_row: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        by_row.setdefault(repr((outcome.point, outcome.attack)), []).append(outcome)
    return SweepResults(rows=[_row(seeds) for seeds in by_row.values()], outcomes=outcomes)


def _row(outcomes: Sequence[Outcome]) -> Row:
    done = [outcome for outcome in outcomes if outcome.status == "done"]
    figures = {
        name: Spread(mean=fmean(values), std=stdev(values) if len(values) > 1 else None)
        for name in FIGURES
        if (values := [value for outcome in done if (value := getattr(outcome, name)) is not None])
    }
    first = outcomes[0]
    warnings = list(dict.fromkeys(text for outcome in outcomes for text in outcome.warnings))
    return Row(
        point=first.point,
        attack=first.attack,
        seeds=len(done),
        failed=len(outcomes) - len(done),
        figures=figures,
        warnings=warnings,
    )


def write_summary(results: SweepResults, out: Path) -> None:
    rows = [
        row.point
        | row.model_dump(exclude={"point", "figures", "warnings"})
        | {f"{name}_{part}": getattr(row.figures.get(name), part, None) for name in FIGURES for part in ("mean", "std")}
        | {"warnings": "; ".join(row.warnings)}
        for row in results.rows
    ]
    outcomes = [
        each.point | each.model_dump(exclude={"point"}) | {"warnings": "; ".join(each.warnings)}
        for each in results.outcomes
    ]
    _write_csv(out / "summary.csv", rows)
    _write_csv(out / "outcomes.csv", outcomes)
    write_json(out / "results.json", results.model_dump(mode="json"))


def _write_csv(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([map(_as_field, rows[0]), *(map(_as_field, row.values()) for row in rows)])
    write_bytes(path, text.getvalue().encode("utf-8-sig"))  # Excel needs the mark to read UTF-8.


def _as_field(value: object) -> object:
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value

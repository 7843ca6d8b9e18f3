"""A sweep's results.json: each figure, and its mean and spread over seeds."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from pydantic import BaseModel

from splitaudit.config.loading import ConfigTables
from splitaudit.evaluation.shown import Shown
from splitaudit.sweeps.cell_results import CellResults
from splitaudit.sweeps.outcomes import Outcome, outcomes_of
from splitaudit_core.parties import FORMAT

FIGURES = (
    "victim_accuracy",
    "accuracy",
    "fidelity",
    "queries",
    "seconds",
    "fit_seconds",
    "fgsm",
    "pgd",
    "accuracy_lost",
    "flagged_at",
    "false_alarms",
    "inversion_mse",
    "inversion_ssim",
    "mean_image_mse",
    "balanced_accuracy",
    "balanced_fidelity",
)
SHARES = (
    "victim_accuracy",
    "accuracy",
    "fidelity",
    "fgsm",
    "pgd",
    "accuracy_lost",
    "balanced_accuracy",
    "balanced_fidelity",
)


class Spread(BaseModel):
    mean: float
    std: float | None  # The sample standard deviation, which one seed does not have.


class Row(BaseModel):
    point: dict[str, Any]
    attack: str
    seeds: int  # Those that completed, and are in the figures.
    failed: int
    figures: dict[str, Spread]
    warnings: list[str]


class SweepResults(Shown):
    format: int = FORMAT
    kind: str = "sweep"
    config: dict[str, Any]  # As it was written.
    rows: list[Row]
    outcomes: list[Outcome]

    @property
    def headline(self) -> str:
        return (
            f"{len(self.rows)} rows from {len(self.outcomes)} outcomes, {sum(row.failed for row in self.rows)} failed"
        )

    @property
    def complete(self) -> bool:
        return not any(row.failed for row in self.rows)


def summarise_cells(found: Sequence[CellResults], tables: ConfigTables, out: Path) -> SweepResults:
    return summarise([outcome for each in found for outcome in outcomes_of(each, out)], tables)


def summarise(outcomes: list[Outcome], tables: ConfigTables) -> SweepResults:
    by_row: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        by_row.setdefault(repr((outcome.point, outcome.attack)), []).append(outcome)
    config = json.loads(json.dumps(tables.values, default=str))
    return SweepResults(config=config, rows=[_row(seeds) for seeds in by_row.values()], outcomes=outcomes)


def _row(outcomes: Sequence[Outcome]) -> Row:
    done = [outcome for outcome in outcomes if outcome.status == "done"]
    figures = {
        name: Spread(mean=fmean(values), std=stdev(values) if len(values) > 1 else None)
        for name in FIGURES
        if (values := [value for outcome in done if (value := getattr(outcome, name)) is not None])
    }
    if any(outcome.flagged_at is None for outcome in done):
        figures.pop("flagged_at", None)  # A mean would hide the seeds in which it escaped.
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

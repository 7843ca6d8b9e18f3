"""The report of a sweep, and of a preset, which is a sweep with published figures."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from splitaudit.presets.reproduction import Reproduction
from splitaudit.reports.curves import MAX_LINES, attack_curves, training_curves
from splitaudit.reports.page import (
    PAPER,
    PREDICTIONS_ON,
    Chart,
    Lines,
    Page,
    Sheet,
    device_name,
    heading,
    notes_of,
    scaled,
)
from splitaudit.sweeps.grid import CASE, CUT, Point
from splitaudit.sweeps.outcomes import Outcome
from splitaudit.sweeps.summary import FIGURES, Row, SweepResults

SHOWN = (
    "victim_accuracy",
    "accuracy",
    "fidelity",
    "balanced_accuracy",
    "balanced_fidelity",
    "accuracy_lost",
    "flagged_at",
    "false_alarms",
    "inversion_mse",
)
MAX_PICTURES = 24


def sweep_page(results: SweepResults, folder: Path) -> Page:
    outcomes, failed = results.outcomes, sum(row.failed for row in results.rows)
    verdict = [f"{failed} of {len(outcomes)} results failed, which is no sign of safety."] if failed else []
    rows = _without_lone_case(results.rows)
    if attacked := [row for row in rows if "fidelity" in row.figures]:
        top = max(attacked, key=lambda row: row.figures["fidelity"].mean)
        verdict.append(f"The highest fidelity is {top.figures['fidelity'].mean:.1%}: {label(top.point, top.attack)}.")
    verdict += [PREDICTIONS_ON] * any(outcome.predictions for outcome in outcomes)
    pictured = {each.picture: each for each in reversed(outcomes) if each.picture}
    trained = {each.training: label(each.point) for each in reversed(outcomes) if each.training}
    runs = {each.run: label(each.point) for each in reversed(outcomes) if each.run}
    caveats = [caveat for each in outcomes for caveat in each.caveats]
    unexplained = [
        each.error for each in outcomes if each.error and not any(each.error in text for text in each.warnings)
    ]
    return Page(
        title=f"splitaudit sweep: {folder.absolute().name}",
        verdict=verdict or [f"All {len(outcomes)} results are in."],
        sheets=[_sheet(results.rows, [_shown(row, SHOWN) for row in results.rows])],
        notes=[*notes_of(caveats), *device_notes(outcomes)],
        warnings=list(dict.fromkeys([*(caveat.text for caveat in caveats if caveat.blocks), *unexplained])),
        charts=[
            *_charts(rows, "fidelity"),
            *_charts(rows, "inversion_mse"),
            _trade_off(attacked),
            *attack_curves((label(each.point, each.attack), each.curves) for each in outcomes),
        ],
        pictures={
            f"{label(each.point)}: MSE {each.inversion_mse:.4f}": folder / picture
            for picture, each in list(reversed(pictured.items()))[:MAX_PICTURES]
        },
        curves=[
            training_curves({name: folder / run for run, name in reversed(trained.items())})[0],
            training_curves({name: folder / run for run, name in reversed(runs.items())})[1],
        ],
        exports=[
            Sheet("Summary", list(map(_exported, results.rows)), "summary.csv"),
            Sheet(
                "Outcomes",
                [_flat(each.model_dump(exclude={"curves", "caveats", "devices"})) for each in outcomes],
                "outcomes.csv",
            ),
        ],
        config=results.config,
    )


def reproduction_page(results: Reproduction, folder: Path) -> Page:
    page, rows = sweep_page(results, folder), []
    for row in results.rows:
        paper = {
            each.figure: each.value
            for each in results.published
            if (each.point, each.attack) == (row.point, row.attack)
        }
        pairs = (((name, row.figures.get(name)), (PAPER + name, paper.get(name))) for name in results.show)
        rows.append(dict(item for pair in pairs for item in pair))
    page.title = f"{results.name} at {results.scale} scale"
    changed = f" Changed: {', '.join(results.overrides)}." * bool(results.overrides)
    page.verdict[:0] = [f"{page.title}: {results.title}.", f"That scale is {results.about_scale}.{changed}"]
    page.sheets = [_sheet(results.rows, rows)]
    compared = [
        {"scale": results.scale, **row.point, "attack": row.attack}
        | {key: getattr(value, "mean", value) for key, value in figures.items()}
        for row, figures in zip(results.rows, rows, strict=True)
    ]
    page.exports.append(Sheet("Comparison", compared, "comparison.csv"))
    return page


def device_notes(outcomes: Iterable[Outcome]) -> list[str]:
    devices = sorted({device for each in outcomes for device in each.devices})
    return [f"Computed on {', '.join(map(device_name, devices))}."] * bool(devices)


def label(point: Point, *more: str, without: str = "") -> str:
    parts = (
        str(value) if key == CASE else f"N={value}" if key == CUT else f"{key.rpartition('.')[2]} {value}"
        for key, value in point.items()
        if key != without
    )
    return ", ".join(filter(None, [*more, *parts]))


def _without_lone_case(rows: list[Row]) -> list[Row]:
    if len({row.point.get(CASE) for row in rows}) > 1:
        return rows
    return [row.model_copy(update={"point": {key: row.point[key] for key in row.point if key != CASE}}) for row in rows]


def _shown(row: Row, names: Iterable[str]) -> dict[str, Any]:
    return {name: row.figures.get(name) for name in names}


def _sheet(rows: Sequence[Row], figures: Sequence[dict[str, Any]]) -> Sheet:
    """An axis that only some cases have goes into one column of text, or the table would be mostly blanks."""
    shared = [key for key in rows[0].point if all(key in row.point for row in rows)]
    return Sheet(
        "Results",
        [
            {key: row.point[key] for key in shared}
            | {"setting": label({key: value for key, value in row.point.items() if key not in shared})}
            | {"attack": row.attack, "seeds": f"{row.seeds} ({row.failed} failed)" if row.failed else row.seeds}
            | own
            for row, own in zip(rows, figures, strict=True)
        ],
    )


def _exported(row: Row) -> dict[str, Any]:
    figures = {
        f"{name}_{part}": getattr(row.figures.get(name), part, None) for name in FIGURES for part in ("mean", "std")
    }
    return _flat(row.model_dump(exclude={"figures"}) | figures)


def _flat(fields: dict[str, Any]) -> dict[str, Any]:
    point, warnings = fields.pop("point"), fields.pop("warnings")
    return point | fields | {"warnings": "; ".join(warnings)}


def _charts(rows: Sequence[Row], figure: str) -> Iterator[Chart]:
    """The figure against each numeric axis, or where there is none, a bar for each point."""
    rows, y = [row for row in rows if figure in row.figures], heading(figure)
    values: dict[str, list[Any]] = defaultdict(list)
    for key, value in (item for row in rows for item in row.point.items()):
        values[key].append(value)
    axes = [key for key, each in values.items() if {*map(type, each)} <= {int, float} and len(set(each)) > 1]
    for axis in axes or [""]:
        lines: dict[str, dict[Any, tuple[Any, float, float]]] = defaultdict(dict)
        for row in (row for row in rows if not axis or axis in row.point):
            # Every attack at a point carries the same inversion.
            name = "" if figure == "inversion_mse" and "fidelity" in row.figures else row.attack
            x, spread = _position(row, axis), row.figures[figure]
            line = lines[label(row.point, name, without=axis) if axis else name]
            line[x] = x, scaled(figure, spread.mean), scaled(figure, spread.std or 0)
        x_title = "server layers, N" if axis == CUT else axis.rpartition(".")[2].replace("_", " ")
        drawn = {name: sorted(line.values()) if axis else list(line.values()) for name, line in lines.items()}
        file = f"{figure}-by-{re.sub(r'[^A-Za-z0-9_.]+', 'all', axis) or 'case'}"
        if len(drawn) <= MAX_LINES:
            yield Chart(file, f"{y.removesuffix(' %')}{f' against {x_title}' * bool(axis)}", x_title, y, drawn)


def _position(row: Row, axis: str) -> Any:
    """An attack may leave part of its budget unspent. One that sends no queries is drawn across the budgets."""
    spent = row.figures["queries"].mean if axis.endswith(".queries") and "queries" in row.figures else 0
    return spent or row.point[axis] if axis else label(row.point)


def _trade_off(rows: Sequence[Row]) -> Chart:
    lines: Lines = defaultdict(list)
    labels = {}
    for row in (row for row in rows if "inversion_mse" in row.figures):
        place = row.figures["inversion_mse"].mean, 100 * row.figures["fidelity"].mean
        lines[label(row.point, row.attack, without=CUT)].append((*place, 0))
        labels[place] = f"N={row.point[CUT]}" if CUT in row.point else ""
    drawn = dict(lines) if len(lines) <= MAX_LINES else {}
    return Chart(
        "trade-off", "The trade-off: lower right is safer", "inversion MSE", "fidelity, %", drawn, labels=labels
    )

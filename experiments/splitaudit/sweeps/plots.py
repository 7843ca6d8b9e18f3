"""Fidelity against each numeric axis of a sweep."""

import io
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from splitaudit.sweeps.summary import Row
from splitaudit_core.files import write_bytes

LOG_SCALE_RATIO = 20
MAX_LINES = 20  # More cannot be told apart.
MARKERS = "osD^v"


def write_plots(rows: Sequence[Row], out: Path) -> None:
    for stale in out.glob("fidelity-by-*.png"):
        stale.unlink()
    rows = [row for row in rows if "fidelity" in row.figures]
    for axis in rows[0].point if rows else ():
        values = [row.point[axis] for row in rows]
        if all(type(value) in (int, float) for value in values) and len(set(values)) > 1:
            lines = _lines(rows, axis)
            if len(lines) <= MAX_LINES:
                write_bytes(out / f"fidelity-by-{axis.replace('*', 'all')}.png", _draw(lines, axis))


def _lines(rows: Sequence[Row], axis: str) -> dict[str, list[Row]]:
    lines: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row.point[axis]):
        others = (f"{key.rpartition('.')[2]} {value}" for key, value in row.point.items() if key != axis)
        lines.setdefault(", ".join([row.attack, *others]), []).append(row)
    return lines


def _position(row: Row, axis: str) -> float:
    """An attack may leave part of its budget unspent. One that sends no queries is drawn across the budgets."""
    spent = row.figures["queries"].mean if axis.endswith(".queries") else 0
    return spent or row.point[axis]


def _draw(lines: dict[str, list[Row]], axis: str) -> bytes:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    plot = figure.subplots()
    for index, (label, rows) in enumerate(lines.items()):
        figures = [row.figures["fidelity"] for row in rows]
        plot.errorbar(
            [_position(row, axis) for row in rows],
            [100 * each.mean for each in figures],
            [100 * (each.std or 0) for each in figures],
            label=label.replace("$", r"\$"),
            marker=MARKERS[index // 2 % len(MARKERS)],
            linestyle="-" if index < MAX_LINES // 2 else "--",
        )
    ticks = sorted({row.point[axis] for rows in lines.values() for row in rows})
    if ticks[0] > 0 and ticks[-1] / ticks[0] >= LOG_SCALE_RATIO:
        plot.set_xscale("log")
    plot.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    plot.xaxis.set_minor_locator(NullLocator())
    plot.set(xlabel=axis.rpartition(".")[2].replace("_", " "), ylabel="fidelity, %")
    plot.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    return image.getvalue()

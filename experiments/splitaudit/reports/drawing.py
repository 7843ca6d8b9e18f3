"""A chart as a PNG."""

import io
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from splitaudit.reports.page import Chart

LOG_SCALE_RATIO = 20
MAX_TICKS = 12
MAX_MARKED = 30
MAX_LABEL = 48
MARKERS = "osD^v"
# Names come from users' files, and a dollar sign in one is no formula.
STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 10}


def draw(chart: Chart) -> bytes:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8, 4), layout="constrained")
        plot = figure.subplots()
        xs = list(dict.fromkeys(x for points in chart.lines.values() for x, _, _ in points))
        handles = (_bars if isinstance(xs[0], str) else _lines)(plot, chart, xs)
        for limit, line in ((chart.x_limit, plot.axvline), (chart.y_limit, plot.axhline)):
            if limit is not None:
                line(limit, color="0.3", linestyle=":", linewidth=1.2)
        for place, label in chart.labels.items():
            plot.annotate(label, place, xytext=(4, 4), textcoords="offset points", fontsize=8)
        plot.set(title=chart.title, xlabel=chart.x, ylabel=chart.y, axisbelow=True)
        plot.grid(alpha=0.25)
        if any(chart.lines):
            figure.legend(
                handles, [label[:MAX_LABEL] for label in chart.lines], loc="outside right center", frameon=False
            )
        figure.savefig(image := io.BytesIO(), format="png", dpi=120)
    return image.getvalue()


def _lines(plot: Axes, chart: Chart, xs: list[float]) -> list[Any]:
    handles: list[Any] = []
    for index, points in enumerate(chart.lines.values()):
        x, y, spread = zip(*points, strict=True)
        marker = MARKERS[index % len(MARKERS)] if len(points) <= MAX_MARKED else None
        style = "-" if index < 10 else "--"  # The colours repeat.
        handles.append(plot.errorbar(x, y, spread if any(spread) else None, marker=marker, linestyle=style))
    if chart.x == "queries" and min(xs) > 0 and max(xs) / min(xs) >= LOG_SCALE_RATIO:
        plot.set_xscale("log")
        plot.xaxis.set_minor_locator(NullLocator())
        plot.xaxis.set_major_formatter("{x:,g}")
    elif len(xs) <= MAX_TICKS and all(x == int(x) for x in xs):
        plot.set_xticks(xs, [f"{x:,.0f}" for x in xs])
    return handles


def _bars(plot: Axes, chart: Chart, names: list[str]) -> list[Any]:
    width, handles = 0.8 / len(chart.lines), []
    for index, points in enumerate(chart.lines.values()):
        x, y, spread = zip(*points, strict=True)
        places = [names.index(name) - 0.4 + (index + 0.5) * width for name in x]
        handles.append(plot.bar(places, y, width, yerr=spread if any(spread) else None))
    plot.set_xticks(range(len(names)), [name[:MAX_LABEL] for name in names], rotation=25, ha="right")
    return handles

"""A chart as a PNG."""

import io
import math
import textwrap
from collections.abc import Iterable
from dataclasses import replace
from itertools import batched
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from matplotlib.transforms import Bbox

from splitaudit.reports.page import Chart

LOG_SCALE_RATIO = 20
MAX_TICKS = 12
MAX_MARKED = 30
MAX_LABEL = 28
MAX_LINES = 6
WIDTH, HEIGHT, LINE_HEIGHT = 4.4, 3.2, 0.22  # In inches, so that the text can be read on a phone.
LINE_WIDTH = 44  # In characters.
MARKERS = "osD^vP"
# Names come from users' files, and a dollar sign in one is no formula.
STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 10}


def in_parts(charts: Iterable[Chart]) -> list[Chart]:
    """A chart with more lines than can be told apart becomes several."""
    parts = []
    for chart in charts:
        count = math.ceil(len(chart.lines) / MAX_LINES)
        for number, lines in enumerate(
            batched(chart.lines.items(), math.ceil(len(chart.lines) / (count or 1)) or 1), 1
        ):
            places = {(x, y) for _, points in lines for x, y, _ in points}
            labels = {place: label for place, label in chart.labels.items() if place in places}
            title = f"{chart.title} ({number} of {count})" if count > 1 else chart.title
            file = f"{chart.file}-{number}" if number > 1 else chart.file
            parts.append(replace(chart, file=file, title=title, lines=dict(lines), labels=labels))
    return parts


def draw(chart: Chart) -> bytes:
    with matplotlib.rc_context(STYLE):
        names = [textwrap.fill(label, LINE_WIDTH, max_lines=3) for label in chart.lines]
        columns = 1 if max(map(len, names)) > LINE_WIDTH // 2 - 4 else 2
        legend_height = LINE_HEIGHT * math.ceil(sum(name.count("\n") + 1 for name in names) / columns) * any(names)
        figure = Figure(figsize=(WIDTH, HEIGHT + legend_height), layout="constrained", dpi=200)
        plot = figure.subplots()
        xs = list(dict.fromkeys(x for points in chart.lines.values() for x, _, _ in points))
        handles = (_bars if isinstance(xs[0], str) else _lines)(plot, chart, xs)
        for limit, line in ((chart.x_limit, plot.axvline), (chart.y_limit, plot.axhline)):
            if limit is not None:
                line(limit, color="0.3", linestyle=":", linewidth=1.2)
        figure.suptitle(textwrap.fill(chart.title, LINE_WIDTH), fontsize=11)
        plot.set(xlabel=chart.x, ylabel=chart.y, axisbelow=True)
        plot.grid(alpha=0.25)
        if any(names):
            figure.legend(handles, names, loc="outside lower center", ncols=columns, frameon=False)
        _label_points(plot, chart)
        figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()


def _label_points(plot: Axes, chart: Chart) -> None:
    """A label that would cover an earlier one is left out, so each has its line's colour."""
    if not chart.labels:
        return
    plot.margins(0.12)
    plot.figure.draw_without_rendering()  # type: ignore[union-attr]
    taken: list[Bbox] = []
    colours = {(x, y): f"C{line}" for line, points in enumerate(chart.lines.values()) for x, y, _ in points}
    for place, label in chart.labels.items():
        text = plot.annotate(label, place, xytext=(4, 4), textcoords="offset points", fontsize=9, in_layout=False)
        text.set_color(colours[place])
        if (box := text.get_window_extent()).count_overlaps(taken):
            text.remove()
        else:
            taken.append(box)


def _lines(plot: Axes, chart: Chart, xs: list[float]) -> list[Any]:
    handles: list[Any] = []
    for index, points in enumerate(chart.lines.values()):
        x, y, spread = zip(*points, strict=True)
        marker = MARKERS[index % len(MARKERS)] if len(points) <= MAX_MARKED else None
        handles.append(plot.errorbar(x, y, spread if any(spread) else None, marker=marker))
        if hollow := [place for place in zip(x, y, strict=True) if place in chart.bounds]:
            colour = handles[-1].lines[0].get_color()
            plot.plot(*zip(*hollow, strict=True), marker=marker, linestyle="", color=colour, mfc="white", zorder=3)
    if chart.x == "queries" and min(xs) > 0 and max(xs) / min(xs) >= LOG_SCALE_RATIO:
        plot.set_xscale("log")
        plot.xaxis.set_minor_locator(NullLocator())
        plot.xaxis.set_major_formatter("{x:,g}")
    elif len(xs) <= MAX_TICKS and all(x == int(x) for x in xs) and max(xs) < 100:
        plot.set_xticks(xs, [f"{x:,.0f}" for x in xs])
    return handles


def _bars(plot: Axes, chart: Chart, names: list[str]) -> list[Any]:
    width, handles = 0.8 / len(chart.lines), []
    for index, points in enumerate(chart.lines.values()):
        x, y, spread = zip(*points, strict=True)
        places = [names.index(name) - 0.4 + (index + 0.5) * width for name in x]
        handles.append(plot.bar(places, y, width, yerr=spread if any(spread) else None))
    plot.set_xticks(range(len(names)), [name[:MAX_LABEL] for name in names], rotation=40, ha="right")
    return handles

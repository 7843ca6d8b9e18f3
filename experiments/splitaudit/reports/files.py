"""A page as report.html, with its tables as CSV and its charts as PNG."""

import base64
import csv
import io
import json
from dataclasses import replace
from pathlib import Path

from jinja2 import Environment, PackageLoader

from splitaudit.reports.drawing import draw, in_parts
from splitaudit.reports.page import Page, Sheet, heading, is_figure
from splitaudit_core.runtime.files import write_bytes

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
CHART_INDEX = ".written"


def write_page(page: Page, folder: Path) -> Path:
    for sheet in (*page.sheets, *page.exports):
        if sheet.file and sheet.rows:
            _write_csv(sheet, folder / sheet.file)
    page = replace(page, charts=in_parts(page.charts), curves=in_parts(page.curves))
    drawn = {chart.file: draw(chart) for chart in (*page.charts, *page.curves) if chart.lines}
    _write_charts({f"{name}.png": image for name, image in drawn.items()}, folder / "charts")
    # A results.json from somebody else could name any file on this machine.
    pictures = {name: path for name, path in page.pictures.items() if path.resolve().is_relative_to(folder.resolve())}
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    environment.filters["embedded"] = lambda image: f"data:image/png;base64,{base64.b64encode(image).decode()}"
    html = environment.get_template("report.html.jinja").render(
        page=page,
        drawn=drawn,
        pictures={caption: path.read_bytes() for caption, path in pictures.items() if path.is_file()},
        config=json.dumps(page.config, indent=2, ensure_ascii=False),
        heading=heading,
        is_figure=is_figure,
    )
    write_bytes(path := folder / "report.html", html.encode(errors="replace"))
    return path


def _write_charts(images: dict[str, bytes], folder: Path) -> None:
    """Charts of an earlier report go, and the user's own files stay."""
    index = folder / CHART_INDEX
    earlier = index.read_text(encoding="utf-8").splitlines() if index.exists() else []
    for stale in (path for path in folder.glob("*.png") if path.name in earlier):
        stale.unlink()
    if images or earlier:
        write_bytes(index, "\n".join(images).encode())
    for name, image in images.items():
        write_bytes(folder / name, image)


def _write_csv(sheet: Sheet, path: Path) -> None:
    keys, text = list(dict.fromkeys(key for row in sheet.rows for key in row)), io.StringIO()
    csv.writer(text).writerows([map(_as_field, keys), *(map(_as_field, map(row.get, keys)) for row in sheet.rows)])
    write_bytes(path, text.getvalue().encode("utf-8-sig", errors="replace"))  # Excel needs the mark to read UTF-8.


def _as_field(value: object) -> object:
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value

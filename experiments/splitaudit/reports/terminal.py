"""A page on the terminal."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from splitaudit.reports.page import Page, Sheet, heading, is_figure

WIDEST_TABLE = 200


def print_page(page: Page, folder: Path | None = None, *, stderr: bool = False) -> None:
    console = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = WIDEST_TABLE
    if page.summary:
        console.print(*page.summary, "", sep="\n", style="bold")
    for line in page.verdict:
        console.print(line, style=None if page.summary else "bold")
    for sheet in (sheet for sheet in page.sheets if sheet.rows):
        console.print(_table(sheet))
        if sheet.note:
            console.print(sheet.note)
        for term, meaning in page.terms.items() if sheet is page.sheets[0] else ():
            console.print(f"{term}: {meaning}", style="dim")
    for line in page.notes:
        console.print(line)
    for warning in page.warnings:
        console.print(f"Warning: {warning}", style="yellow")
    if folder:
        console.print(f"Results: {folder / 'results.json'}\nReport: {folder / 'report.html'}", soft_wrap=True)


def _table(sheet: Sheet) -> Table:
    keys = sheet.columns
    # Folded, since a figure that is cut short would be another figure.
    columns = [
        Column(Text(heading(key)), justify="right" if is_figure(key) else "left", overflow="fold") for key in keys
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for row in sheet.texts():
        table.add_row(*map(Text, row.values()))
    return table

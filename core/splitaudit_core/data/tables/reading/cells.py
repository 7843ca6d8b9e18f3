"""A file's cells, before anything is decided about what they mean."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self
from unicodedata import normalize

import polars as pl

from splitaudit_core.errors import InputError
from splitaudit_core.runtime.memory import require_memory

MISSING = ["", "?", "n/a", "#n/a", "<na>", "nan", "null", "\\n"]
MISSING_NUMBER = [*MISSING, "na", "n.a.", "nat", "none", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "."]
BYTES_PER_CELL = 32  # 16 as text, and the rest as the numbers that it becomes.
LONGEST_QUOTE = 40


@dataclass(frozen=True)
class Cells:
    path: Path
    frame: pl.DataFrame
    places: pl.Series  # Each row's number, for messages: its line where there is a separator.
    separator: str | None = None
    has_header: bool = True
    starts_unnamed: bool = False  # The header has no name for the first column.

    def text(self, name: str) -> pl.Series:
        """A column as a CSV file would hold it, so that every format is read by the same rules."""
        column = self.frame[name]
        if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
            raise InputError(
                f'{self.path}: the column "{name}" holds lists, objects or bytes: '
                "give each value a column of its own, or list it in data.ignore"
            )
        if isinstance(column.dtype, pl.Duration):
            column = column.dt.total_microseconds() / 1e6
        return column if self.separator else column.cast(pl.String).str.strip_chars()

    def only(self, rows: pl.Series) -> Self:
        return replace(self, frame=self.frame.filter(rows), places=self.places.filter(rows))

    def place(self, row: int) -> str:
        return f"{'line' if self.separator else 'row'} {self.places[row]}"

    def error(self, name: str, wrong: pl.Series, problem: str) -> InputError:
        """About the first cell of a column that is `wrong`."""
        row = wrong.arg_true()[0]
        value = self.text(name)[row]
        value = value if len(value) <= LONGEST_QUOTE else value[:LONGEST_QUOTE] + "..."
        return InputError(f'{self.path}, {self.place(row)}, column "{name}": "{value}" {problem}')


def without(text: pl.Series, words: list[str]) -> pl.Series:
    """With nulls in place of the words, in any case."""
    return text.set(text.str.to_lowercase().is_in(words).fill_null(False), None)


def plain(text: str) -> str:
    """What spellings share when they differ only in case, in spaces or in how an accent is encoded."""
    return " ".join(normalize("NFC", text).lower().split())


def column_names(path: Path, header: Iterable[str]) -> list[str]:
    names = [" ".join(name.split()) or unnamed(index) for index, name in enumerate(header)]
    seen: dict[str, int] = {}
    for position, name in enumerate(names, 1):
        if name.startswith("^") and name.endswith("$"):  # Polars would take it for a pattern.
            raise InputError(f'{path}: the name "{name}" cannot both start with ^ and end with $: rename the column')
        if seen.setdefault(name, position) != position:
            raise InputError(f'{path}: columns {seen[name]} and {position} are both called "{name}": rename one')
    return names


def unnamed(index: int) -> str:
    return f"column {index + 1}"


def require_room(path: Path, cells: int, text: int = 0) -> None:
    require_memory(cells * BYTES_PER_CELL + text, f"reading {path}", "use fewer rows or columns")

"""Finding the columns that a config, or another file, refers to."""

import re
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from splitaudit_core.data.tables.reading.cells import Cells, plain, unnamed
from splitaudit_core.data.tables.reading.header import LABEL_NAMES
from splitaudit_core.data.tables.reading.table import Table
from splitaudit_core.errors import InputError

MOST_LISTED = 30


def find_column(cells: Cells, wanted: str | int, key: str) -> str:
    """By its name, or by its position counted from 1."""
    names = cells.frame.columns
    if isinstance(wanted, str) and (name := _match(cells, wanted)):
        return name
    if str(wanted).isdecimal() and 1 <= int(wanted) <= len(names):
        return names[int(wanted) - 1]
    raise InputError(
        f'{key} has "{wanted}", but {cells.path} has no such column: '
        f"give a position from 1 to {len(names)}, or one of {_listed(names)}"
    )


def guess_label(cells: Cells, ignored: set[str], notes: list[str]) -> str:
    names = [name for name in cells.frame.columns if name not in ignored and not is_row_index(cells, name)]
    if not names:
        raise InputError(f"data.ignore leaves no column of {cells.path}")
    likely = [name for name in names if plain(name) in LABEL_NAMES]
    name = likely[0] if len(likely) == 1 else names[-1]
    which = "the column" if len(likely) == 1 else "the last column,"
    notes.append(f'took {which} "{name}"{"," * (len(likely) != 1)} as the label: set data.label to choose another')
    return name


def is_row_index(cells: Cells, name: str) -> bool:
    """As pandas and R write it, or as pandas writes it again after reading it."""
    if re.fullmatch(r"Unnamed: 0(\.\d+)?|__index_level_\d+__", name):
        return True
    return cells.starts_unnamed and name == unnamed(0) and cells.text(name).is_unique().all()


def named_like(cells: Cells, table: Table, notes: list[str]) -> Cells:
    """With the names that the training file gives its columns. Only the label may be absent."""
    needed = [column.name for column in table.columns]
    names = list(table.names or (*needed, table.label))
    if cells.has_header:
        found = {name: match for name in (*needed, table.label) if (match := _match(cells, name, names))}
        if not (absent := [name for name in needed if name not in found]):
            return replace(cells, frame=pl.DataFrame({name: cells.frame[own] for name, own in found.items()}))
        if names != [unnamed(index) for index in range(len(names))]:
            raise InputError(
                f'{cells.path} lacks the training rows\' column "{absent[0]}": it has {_listed(cells.frame.columns)}'
            )
    if cells.frame.width == len(names) - 1:
        names.remove(table.label)
    if cells.frame.width != len(names):
        raise InputError(
            f"{cells.path} has {cells.frame.width} columns, and the training rows have {len(names)}: "
            "give both files the same columns, or a header"
        )
    if cells.has_header or unnamed(1) not in table.names:
        notes.append(f"matched the columns of {cells.path.name} by position, as only one of the files has a header")
    return replace(cells, frame=cells.frame.rename(dict(zip(cells.frame.columns, names, strict=True))))


def _match(cells: Cells, wanted: str, taken: Sequence[str] = ()) -> str | None:
    if wanted in cells.frame:
        return wanted
    alike = [name for name in cells.frame.columns if plain(name) == plain(wanted) and name not in taken]
    if len(alike) > 1:
        raise InputError(f'{cells.path}: "{wanted}" could be any of {_listed(alike)}: spell it exactly')
    return alike[0] if alike else None


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
    return ", ".join(f'"{name}"' for name in names[:MOST_LISTED]) + more

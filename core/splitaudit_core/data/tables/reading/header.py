"""Telling a header from a first row of data."""

import re
from collections.abc import Collection
from pathlib import Path

import polars as pl

from splitaudit_core.data.tables.reading.cells import MISSING_NUMBER, plain, without
from splitaudit_core.errors import InputError

NUMBER = re.compile(r"[-+]?[.,]?[0-9]+([.,:T -][0-9]+)*\.?([eE][-+]?[0-9]+)?")  # In any notation, or a date.
LABEL_NAMES = ("label", "target", "class", "y")
SAMPLE_ROWS = 200
RARE = 0.1


def is_header(path: Path, line: int, frame: pl.DataFrame, expected: Collection[str]) -> bool:
    """Whether the first row is unlike those below it."""
    first = [plain(cell) for cell in frame.row(0)]
    if _counts_columns(first) and not (frame[1:, 2] == first[2]).all():
        return True
    known = {*LABEL_NAMES, *map(plain, expected)}
    below, repeats = frame[1:], repeats_first_row(frame)[1:]
    if repeats.sum() <= RARE * below.height:  # Files that were joined end to end repeat their header.
        below = below.filter(~repeats)
    votes = [_is_name(cell, column) for cell, column in zip(first, below, strict=True)]
    if any(vote is not False and cell in known for cell, vote in zip(first, votes, strict=True)):
        return True
    if False not in votes or votes.count(True) > votes.count(False):
        return True
    if votes[-1]:  # Years or wavelengths as names, or else a class that has only this row.
        raise InputError(
            f"{path}: cannot tell whether line {line} is a header or a row of data: "
            "if it is a header, set data.label to the label column's name, and if not, add a header"
        )
    return False


def repeats_first_row(frame: pl.DataFrame) -> pl.Series:
    return frame.select(pl.all_horizontal(pl.all() == pl.all().first())).to_series()


def _counts_columns(first: list[str]) -> bool:
    """Pandas calls the columns of an array 0, 1, 2 and so on, perhaps after an index and before a label."""
    names = first[not first[0] : -1]
    return len(names) > 2 and names == [str(index) for index in range(len(names))]


def _is_name(cell: str, below: pl.Series) -> bool | None:
    """None where the column gives no sign."""
    sample = without(below.head(SAMPLE_ROWS), MISSING_NUMBER).drop_nulls()
    if cell in MISSING_NUMBER or sample.is_empty():
        return None
    if NUMBER.fullmatch(cell):
        return False
    if 2 * sample.str.contains(f"^(?:{NUMBER.pattern})$").sum() > len(sample):
        return True
    if (below.unique().str.to_lowercase().str.strip_chars_end(".") == cell.rstrip(".")).any():
        return False
    return True if 2 * sample.n_unique() <= len(sample) else None

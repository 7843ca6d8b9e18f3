"""Splitting CSV and its relatives into cells.

The standard library splits the lines, as Polars fills short rows in silence and cannot say on which line a row is.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import polars as pl

from splitaudit_core.data.tables.reading.cells import Cells, column_names, require_room, unnamed
from splitaudit_core.data.tables.reading.files import ending, opened
from splitaudit_core.data.tables.reading.header import NUMBER, is_header, repeats_first_row
from splitaudit_core.errors import InputError

Row = tuple[int, list[str]]  # The line that it starts on, and its fields.

SEPARATORS = "\t;|,"  # In a tie the comma loses, since it may be a decimal mark.
SAMPLE_LINES = 200
REGULAR_SHARE = 0.7
CELLS_AT_ONCE = 100_000


def read_delimited(path: Path, expected: Collection[str], notes: list[str]) -> Cells:
    with opened(path) as file:
        lines = list(islice(file, SAMPLE_LINES))
        if any("\0" in line for line in lines):
            raise InputError(f"{path} has NUL characters, as UTF-16 does: save it as UTF-8 text, without them")
        if lines and (declared := re.match(r'"?sep=(.)', lines[0], re.IGNORECASE)):
            separator, lines[0] = declared[1], "\n"
        else:
            separator = _separator(path, lines)
        rows = _rows(path, chain(lines, file), separator)
        sample = list(islice(rows, SAMPLE_LINES))
        if not sample:
            raise InputError(f"{path} has no rows")
        width = _usual_width(sample)
        if width == 1:
            raise InputError(f"{path} has only one column: separate its columns with commas, semicolons or tabs")
        size = path.stat().st_size
        require_room(path, size * len(lines) // sum(map(len, lines)) * width, size)
        # Rows need not all end in the separators that most do.
        needed = max(_used_width(fields) for _, fields in sample if len(fields) == width)
        start = next((index for index, (_, fields) in enumerate(sample) if _is_full(fields, needed)), 0)
        frame, places = _frame(path, chain(sample[start:], rows), width, needed)

    above = sample[:start]
    if has_header := is_header(path, places[0], frame, expected):
        header, data = list(frame.row(0)), ~repeats_first_row(frame)
        frame, places = frame.filter(data), places.filter(data)
    else:
        header = [""] * width
        if first_rows := [row for row in above if not _is_title(row[1])]:
            first, their_places = _frame(path, iter(first_rows), width, needed)
            frame, places = pl.concat([first, frame]), pl.concat([their_places, places])
            above = [row for row in above if _is_title(row[1])]
    if frame.is_empty():
        raise InputError(f"{path} has no rows below its header")
    if above:
        notes.append(f"skipped the text above line {sample[start][0]} of {path.name} as a title")
    while not header[-1] and (frame.to_series(-1) == "").all():
        frame, header = frame[:, :-1], header[:-1]
    frame.columns = column_names(path, header)
    return Cells(path, frame, places, separator, has_header, has_header and not header[0])


def _separator(path: Path, lines: list[str]) -> str:
    """Of those that split most lines alike, the one that leaves the most numbers whole."""

    def merit(separator: str) -> tuple[bool, float, float]:
        rows: list[Row] = []
        with suppress(InputError):  # The sample may end inside a quoted field.
            rows.extend(_rows(path, lines, separator, strict=False))
        if not rows or (width := _usual_width(rows)) == 1:
            return False, 0, 0
        usual = [fields for _, fields in rows if len(fields) == width]
        numbers = sum(bool(NUMBER.fullmatch(field.strip())) for fields in usual for field in fields)
        return len(usual) >= REGULAR_SHARE * len(rows), numbers / (len(usual) * width), len(usual)

    merits = {separator: merit(separator) for separator in SEPARATORS}
    if not any(map(any, merits.values())) and ending(path) in (".data", ".txt") and merit(" ")[0]:
        return " "
    return max(merits, key=merits.__getitem__)


def _rows(path: Path, lines: Iterable[str], separator: str, *, strict: bool = True) -> Iterator[Row]:
    """Without the empty ones."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for fields in reader:
            if "".join(fields).strip():
                yield line, fields
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a quoted field does not end where it should ({error}): "
            "put the separator directly after its closing quotation mark, and double any such mark inside it"
        ) from None


def _frame(path: Path, rows: Iterator[Row], width: int, needed: int) -> tuple[pl.DataFrame, pl.Series]:
    frames: list[pl.DataFrame] = []
    places: list[pl.Series] = []
    while True:
        # Only the fields are kept: a list for each row would keep the garbage collector busy.
        flat: list[str] = []
        lines = []
        for line, fields in islice(rows, max(SAMPLE_LINES, CELLS_AT_ONCE // width)):
            flat += fields if len(fields) == width else _fitted(path, line, fields, width, needed)
            lines.append(line)
        if not lines:
            return pl.concat(frames), pl.concat(places)
        require_room(path, len(flat))  # A compressed file's size says little.
        cells = pl.Series(flat, dtype=pl.String).str.strip_chars()
        frames.append(pl.DataFrame({unnamed(index): cells.gather_every(width, index) for index in range(width)}))
        places.append(pl.Series(lines))


def _fitted(path: Path, line: int, fields: list[str], width: int, needed: int) -> list[str]:
    if len(fields) < needed or _used_width(fields) > width:
        remedy = (
            "put quotation marks around any value that has the separator in it"
            if len(fields) > width
            else "complete that line, or delete it"
        )
        raise InputError(
            f"{path}, line {line} has {len(fields)} field{'s' * (len(fields) > 1)}, "
            f"but most lines have {width}: {remedy}"
        )
    return (fields + [""] * width)[:width]


def _usual_width(rows: list[Row]) -> int:
    counts = Counter(len(fields) for _, fields in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _used_width(fields: list[str]) -> int:
    return max(position for position, field in enumerate(fields, 1) if field.strip())


def _filled(fields: list[str]) -> list[str]:
    return [field.strip() for field in fields if field.strip()]


def _is_full(fields: list[str], width: int) -> bool:
    """A spreadsheet gives a title as many separators as any row, so the fields that hold something are counted."""
    return len(fields) >= width and 2 * len(_filled(fields)) > width and not fields[0].startswith("# ")


def _is_title(fields: list[str]) -> bool:
    filled = _filled(fields)
    return fields[0].startswith("# ") or (len(filled) == 1 and not NUMBER.fullmatch(filled[0]))

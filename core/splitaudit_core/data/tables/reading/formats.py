"""Reading a file's cells, whatever its format."""

import json
from collections.abc import Collection
from pathlib import Path

import polars as pl

from splitaudit_core.data.tables.reading.cells import Cells, column_names, require_room
from splitaudit_core.data.tables.reading.delimited import read_delimited
from splitaudit_core.data.tables.reading.files import DELIMITED_ENDINGS, JSON_ENDINGS, PARQUET_ENDINGS, ending, opened
from splitaudit_core.errors import InputError

LIBRARY_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)
JSON_COPIES = 3  # As text, as bytes and as cells.


def read_cells(path: Path, expected: Collection[str], notes: list[str]) -> Cells:
    """`expected` are names that a header is likely to have."""
    if not path.exists():
        raise InputError(f"cannot read {path}: there is no such file")
    if ending(path) in DELIMITED_ENDINGS:
        return read_delimited(path, expected, notes)
    if ending(path) not in JSON_ENDINGS | PARQUET_ENDINGS:
        raise InputError(f'cannot read {path}: save it as CSV (in Excel, as "CSV UTF-8"), JSON Lines or Parquet')
    frame = _json_lines(path) if ending(path) in JSON_ENDINGS else _parquet(path)
    if frame.is_empty():
        raise InputError(f"{path} has no rows")
    frame.columns = column_names(path, frame.columns)
    return Cells(path, frame, pl.int_range(1, frame.height + 1, eager=True))


def _json_lines(path: Path) -> pl.DataFrame:
    require_room(path, 0, JSON_COPIES * path.stat().st_size)
    with opened(path) as file:
        text = file.read()
    if not text.strip():
        return pl.DataFrame()
    try:
        return pl.read_ndjson(text.encode(), infer_schema_length=None)
    except LIBRARY_ERRORS as error:
        # Polars does not say where.
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip() and not _is_object(line):
                raise InputError(
                    f"{path}, line {number} is not a JSON object: write each row as one object on a line of its own"
                ) from None
        raise InputError(f"cannot read {path} ({_reason(error)}): give each key one number or one text") from None


def _is_object(line: str) -> bool:
    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return isinstance(json.loads(line, parse_constant=refuse), dict)
    except (ValueError, RecursionError):
        return False


def _parquet(path: Path) -> pl.DataFrame:
    try:
        scan = pl.scan_parquet(path.absolute(), glob=False)
        require_room(path, scan.select(pl.len()).collect().item() * len(scan.collect_schema()))
        return scan.collect()
    except LIBRARY_ERRORS as error:
        raise InputError(f"cannot read {path} as Parquet ({_reason(error)}): save or copy it again") from None


def _reason(error: BaseException) -> str:
    return str(error).partition("\n")[0]

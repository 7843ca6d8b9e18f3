"""Reading tables from CSV, TSV, JSON Lines and Parquet. Polars is imported only once a table is read."""

from collections.abc import Sequence
from pathlib import Path

from splitaudit_core.data.tables.reading.files import is_table
from splitaudit_core.data.tables.reading.table import Table, TablePart

__all__ = ["Table", "TablePart", "is_table", "read_like", "read_table"]


def read_table(
    source: Path, label: str | int | None, ignore: Sequence[str] = (), categories: Sequence[str] = ()
) -> Table:
    """One file, or a folder with train.* and perhaps test.* in it. The training rows decide what each column is."""
    from splitaudit_core.data.tables.reading import parts

    return parts.read_table(source, label, ignore, categories)


def read_like(source: Path, table: Table) -> TablePart:
    """More rows with the columns and categories of `table`, with or without labels. Of a folder, only train.*."""
    from splitaudit_core.data.tables.reading import parts

    return parts.read_like(source, table)

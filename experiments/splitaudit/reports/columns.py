"""What the server recovers of each column of a table, or each channel of a signal."""

from collections.abc import Iterable, Sequence
from typing import Any

from splitaudit.reports.page import Sheet
from splitaudit_core.data.column_errors import ColumnError

MOST_SHOWN, FEWEST_OF_EACH = 15, 3  # In all, and of each set of columns. The CSV file has them all.
NOTE = (
    "The best recovered come first. A number's error is in its own units: the root mean square, or the median where "
    "that shows more of a leak. The guess is the column's mean, median or commonest value, which the server could give "
    "without seeing anything. columns.csv has every column."
)


def column_sheets(groups: Iterable[tuple[dict[str, Any], Sequence[ColumnError]]]) -> tuple[Sheet, Sheet]:
    """One to show and one to export. Each set of columns comes with the cells that say whose it is."""
    shown: list[dict[str, Any]] = []
    exported: list[dict[str, Any]] = []
    groups = [(whose, columns) for whose, columns in groups if columns]
    for whose, columns in groups:
        exported += [whose | column.model_dump() for column in columns]
        most = max(FEWEST_OF_EACH, MOST_SHOWN // len(groups))
        shown += [
            whose | {"column": each.name, **dict(zip(("error", "guess"), each.described(), strict=True))}
            for each in sorted(columns, key=lambda column: column.share_left)[:most]
        ]
    title = "What the server recovers of each column"
    return Sheet(title, shown, note=NOTE), Sheet(title, exported, "columns.csv")

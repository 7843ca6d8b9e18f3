"""What the server recovers of each column of a table."""

from collections.abc import Iterable, Sequence
from typing import Any

from splitaudit.reports.page import Sheet
from splitaudit_core.data.modality import ColumnError

MOST_SHOWN = 15  # Of each set of columns. The CSV file has them all.
NOTE = (
    "The best recovered come first. A number's error is a root mean square in its own units. The guess is the column's "
    "mean or its commonest value, which the server could give without seeing anything."
)


def column_sheets(groups: Iterable[tuple[dict[str, Any], Sequence[ColumnError]]]) -> tuple[Sheet, Sheet]:
    """One to show and one to export. Each set of columns comes with the cells that say whose it is."""
    shown: list[dict[str, Any]] = []
    exported: list[dict[str, Any]] = []
    for whose, columns in groups:
        exported += [whose | column.model_dump() for column in columns]
        shown += [
            whose | {"column": each.name, "error": each.describe(each.error), "guess": each.describe(each.guess_error)}
            for each in sorted(columns, key=lambda column: column.share_left)[:MOST_SHOWN]
        ]
    title = "What the server recovers of each column"
    return Sheet(title, shown, note=NOTE), Sheet(title, exported, "columns.csv")

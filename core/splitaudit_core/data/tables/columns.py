"""What the parties know about a table's columns."""

from splitaudit_core.settings import Settings

OTHER = -1.0  # In place of a category's index, for one that is rare or that training never saw.


class Column(Settings):
    name: str
    categories: tuple[str, ...] | None = None  # None for a number. Sorted as pandas and scikit-learn sort them.
    missing: bool = False  # Some training row has no value here.
    other: bool = False  # Some training rows hold a rare category that was left out of `categories`.

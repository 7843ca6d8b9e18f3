"""One spelling for each category or class."""

from collections import Counter
from collections.abc import Callable
from unicodedata import normalize

import polars as pl

from splitaudit_core.data.tables.reading.cells import plain

MAYBE_MISSING = ("na", "none")  # Also North America, or no garage.


def count_spellings(text: pl.Series, notes: list[str], key: Callable[[str], str] = plain) -> Counter[str]:
    """How often each value occurs, under its commonest spelling."""
    chosen: dict[str, str] = {}
    counts: Counter[str] = Counter()
    merged = None
    spellings = text.drop_nulls().rename("spelling").value_counts().sort("count", "spelling", descending=[True, False])
    for spelling, count in spellings.iter_rows():
        spelling = " ".join(normalize("NFC", spelling).split())  # What cannot be seen must not decide the order.
        usual = chosen.setdefault(key(spelling), spelling)
        counts[usual] += count
        if usual != spelling:
            merged = merged or f'"{usual}" and "{spelling}"'
    for word in MAYBE_MISSING:
        if word in chosen:
            notes.append(f'took "{chosen[word]}" in the column "{text.name}" as a value, not as a missing one')
    if not merged:
        return counts
    notes.append(f'took spellings such as {merged} in the column "{text.name}" as the same')
    # Which spelling is commonest is chance, and must not decide the order.
    if sorted(counts) != sorted(counts, key=key):
        return Counter({key(spelling): count for spelling, count in counts.items()})
    return counts

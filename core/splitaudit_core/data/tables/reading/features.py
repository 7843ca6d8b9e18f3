"""Deciding what each column is, and turning its cells into numbers."""

import re

import numpy as np
import polars as pl

from splitaudit_core.data.tables.columns import OTHER, Column
from splitaudit_core.data.tables.reading.cells import MISSING, MISSING_NUMBER, Cells, plain, without
from splitaudit_core.data.tables.reading.numbers import Numbers, days, truth_values, written
from splitaudit_core.data.tables.reading.spellings import count_spellings

MOST_CATEGORIES = 256
NEARLY_ALL = 0.9
FEWEST_TO_JUDGE = 10  # Fewer values than this may all differ by chance.
MOST_AMOUNTS = 20  # "36 months" and "60 months" are fair categories, but many such values are a measurement.
LARGEST = float(np.finfo(np.float32).max)
MONEY_OR_SHARE = r"^[-+(]?(\p{Sc}\s?[-+]?\d[\d.,\s]*|\d[\d.,\s]*(\p{Sc}|%))\)?$"
WITH_UNIT = r"^[-+]?\d[\d.,]*\s?([\p{L}°/]{1,8})$"
MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
OTHER_DATE = (
    rf"(?i)^(\d\d?[-/.]\d\d?[-/]\d\d(\d\d)?|\d\d\.\d\d\.\d\d|\d\d?\.\d\d?\.\d{{4}}|\d{{4}}[-/.]\d\d?[-/.]\d\d?"
    rf"|\d\d?[-. ]+{MONTH}[-., ]+\d{{2,4}}|{MONTH}\.? \d\d?,? \d{{4}})([T ].*)?$"
)
REMEDY = "or list the column in data.categories or data.ignore"


def learn_column(
    numbers: Numbers, name: str, notes: list[str], *, as_categories: bool
) -> tuple[Column, pl.Series] | None:
    """A column and its training values, or None if it is of no use."""
    values, words = numbers.read(name)
    if not as_categories:
        values, words = _as_measurements(numbers.cells, name, values, words, notes)
    if words.any():
        if not as_categories:
            refuse_stray_words(numbers.cells, name, values, words, f"correct or empty that cell, {REMEDY}")
            _refuse_unread_measurements(numbers.cells, name)
        text = without(numbers.cells.text(name), MISSING)
        if not as_categories and nearly_all_differ(text):
            notes.append(f'left out the column "{name}", whose texts are nearly all different')
            return None
        counts = dict(count_spellings(text, notes))
        order = sorted(counts)
    elif as_categories:
        counted = values.drop_nulls().rename("value").value_counts().sort("value")
        counts = {written(value): count for value, count in counted.iter_rows()}
        order = list(counts)
    else:
        if _is_constant(name, values, notes):
            return None
        if re.search(r"(^|[ _])(id|ID|Id)$|[a-z]I[dD]$", name) and nearly_all_differ(values):
            notes.append(f'kept the column "{name}" as a number: list it in data.ignore if it is an identifier')
        return Column(name=name, missing=values.has_nulls()), _finite(numbers.cells, name, values)

    kept = set(sorted(counts, key=lambda each: (-counts[each], plain(each)))[:MOST_CATEGORIES])
    if other := len(kept) < len(counts):
        notes.append(f'kept the {len(kept)} commonest of the {len(counts):,} categories in the column "{name}"')
    column = Column(name=name, categories=tuple(each for each in order if each in kept), other=other)
    values = column_values(numbers, column)
    if _is_constant(name, values, notes):
        return None
    return column.model_copy(update={"missing": values.has_nulls()}), values


def column_values(numbers: Numbers, column: Column) -> pl.Series:
    """Null where missing."""
    cells, name = numbers.cells, column.name
    if column.categories is None:
        values, words = _as_measurements(cells, name, *numbers.read(name), [])
        if words.any():
            raise cells.error(name, words, "is not a number, as in the training rows: correct or empty that cell")
        return _finite(cells, name, values)
    if not (known := pl.Series(column.categories, dtype=pl.String).cast(pl.Float64, strict=False)).has_nulls():
        values, words = numbers.read(name)  # So that 1.0 is the category 1.
        found = values.replace_strict(known, pl.int_range(len(known), eager=True), default=OTHER)
        return found.cast(pl.Float64).set(values.is_null() & ~words, None)
    indices = {plain(category): float(index) for index, category in enumerate(column.categories)}
    text = cells.text(name)
    distinct = without(text.unique(), MISSING).drop_nulls()
    found = pl.Series([indices.get(plain(each), OTHER) for each in distinct], dtype=pl.Float64)
    return text.replace_strict(distinct, found, default=None, return_dtype=pl.Float64)


def refuse_stray_words(cells: Cells, name: str, values: pl.Series, words: pl.Series, remedy: str) -> None:
    """One slip must not turn a column of numbers into categories."""
    found = values.drop_nulls()
    if len(found) >= words.sum() or found.n_unique() > cells.text(name).filter(words).n_unique():
        raise cells.error(name, words, f"is not a number like the others in its column: {remedy}")


def nearly_all_differ(column: pl.Series) -> bool:
    present = column.drop_nulls()
    return len(present) >= FEWEST_TO_JUDGE and present.n_unique() >= NEARLY_ALL * len(present)


def _as_measurements(
    cells: Cells, name: str, values: pl.Series, words: pl.Series, notes: list[str]
) -> tuple[pl.Series, pl.Series]:
    """Truth values and dates as numbers, in a column that has mostly those. Any other column is left as it is."""
    if not words.any():
        return values, words
    text = cells.text(name)
    distinct = without(text.unique(), MISSING_NUMBER).drop_nulls()
    for convert, kind in ((truth_values, "true or false"), (days, "a date such as 2024-12-31")):
        if (converted := convert(distinct)).is_null().all():
            continue
        found = text.replace_strict(distinct, converted, default=None, return_dtype=pl.Float64)
        if not (unread := found.is_null() & (words | values.is_not_null())).any():
            if convert is days:
                notes.append(f'took the dates in the column "{name}" as days since 1970')
            return found, unread
        if found.count() > unread.sum():
            raise cells.error(name, unread, f"is not {kind} like the others in its column: correct it, {REMEDY}")
    return values, words


def _refuse_unread_measurements(cells: Cells, name: str) -> None:
    """Amounts and dates would otherwise pass for categories or identifiers."""
    text = cells.text(name)
    distinct = without(text.unique(), MISSING_NUMBER).drop_nulls()
    amount = "is a number with a sign or a unit: write the numbers alone"
    checks = {MONEY_OR_SHARE: amount, OTHER_DATE: "is a date in a form that is not read: write dates as 2024-12-31"}
    if len(distinct) > MOST_AMOUNTS and distinct.str.extract(WITH_UNIT).drop_nulls().n_unique() == 1:
        checks[WITH_UNIT] = amount
    for pattern, problem in checks.items():
        if 2 * distinct.str.contains(pattern).sum() > len(distinct):
            raise cells.error(name, text.str.contains(pattern), f"{problem}, {REMEDY}")


def _is_constant(name: str, values: pl.Series, notes: list[str]) -> bool:
    if constant := values.n_unique() == 1:
        reason = "is empty" if values.has_nulls() else "is the same in every training row"
        notes.append(f'left out the column "{name}", which {reason}')
    return constant


def _finite(cells: Cells, name: str, values: pl.Series) -> pl.Series:
    if (too_large := values.abs() > LARGEST).any():
        raise cells.error(name, too_large, "is infinite, or too large for 32 bits: correct or empty that cell")
    return values

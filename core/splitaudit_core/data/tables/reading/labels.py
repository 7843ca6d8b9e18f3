"""Reading the label column."""

import numpy as np
import polars as pl

from splitaudit_core.data.tables.reading.cells import MISSING, Cells, plain, without
from splitaudit_core.data.tables.reading.features import nearly_all_differ, refuse_stray_words
from splitaudit_core.data.tables.reading.numbers import Numbers, written
from splitaudit_core.data.tables.reading.spellings import count_spellings
from splitaudit_core.errors import InputError

LARGEST_WHOLE = 2**53
MOST_FRACTIONS = 20  # Half stars can be classes, but prices cannot.


def learn_labels(cells: Cells, name: str, notes: list[str], *, guessed: bool, as_categories: bool) -> pl.Series:
    """Whole numbers or text, and null where a row has no label."""
    values, words = Numbers(cells).read(name)
    fractions = not words.any() and not _is_whole(values).all()
    if words.any():
        if not as_categories:
            refuse_stray_words(cells, name, values, words, "correct it, or list the column in data.categories")
        text = without(cells.text(name), MISSING)
        labels = _respelled(text, list(count_spellings(text, notes, _key)))
    else:
        labels = _written(values) if fractions else values.cast(pl.Int64)
    classes = labels.drop_nulls().n_unique()
    if nearly_all_differ(labels) or (fractions and (guessed or classes > MOST_FRACTIONS)):
        raise InputError(
            f'{cells.path}: the column "{name}" looks like a measurement or an identifier, with {classes:,} different '
            f"values{', some of them fractions' * fractions}: set data.label to the column that holds the classes"
        )
    if classes < 2:
        raise InputError(
            f'{cells.path}: the column "{name}" has {"only one class" if classes else "no labels"}: '
            "set data.label to the column that holds the classes"
        )
    if not (single := labels.filter(labels.is_unique()).drop_nulls()).is_empty():
        notes.append(f'the class "{single[0]}" has only one training row')
    return labels


def labels_like(cells: Cells, name: str, training: np.ndarray) -> pl.Series:
    """Spelled as the training labels are. A class that they lack is kept, for the caller to judge."""
    if training.dtype.kind == "i":
        values, words = Numbers(cells).read(name)
        if (wrong := words | ~_is_whole(values)).any():
            raise cells.error(name, wrong, "is not a whole number, as the training labels are: label both files alike")
        return values.cast(pl.Int64)
    classes = pl.Series(np.unique(training))
    if not classes.cast(pl.Float64, strict=False).has_nulls():
        values, words = Numbers(cells).read(name)
        if not words.any():
            return _written(values)
    return _respelled(without(cells.text(name), MISSING), classes.to_list())


def to_array(labels: pl.Series) -> np.ndarray:
    return labels.to_numpy().astype(str if labels.dtype == pl.String else np.int64)


def _key(label: str) -> str:
    """Files in the format of C4.5, such as Adult's test set, end each row with a full stop."""
    return plain(label).removesuffix(".")


def _respelled(text: pl.Series, classes: list[str]) -> pl.Series:
    known = {_key(each): each for each in classes}
    distinct = text.drop_nulls().unique().sort()
    spellings = pl.Series([known.setdefault(_key(each), each) for each in distinct], dtype=pl.String)
    return text.replace_strict(distinct, spellings, default=None, return_dtype=pl.String)


def _written(values: pl.Series) -> pl.Series:
    distinct = values.drop_nulls().unique()
    spellings = pl.Series([written(each) for each in distinct], dtype=pl.String)
    return values.replace_strict(distinct, spellings, default=None, return_dtype=pl.String)


def _is_whole(values: pl.Series) -> pl.Series:
    return ((values == values.floor()) & (values.abs() < LARGEST_WHOLE)).fill_null(True)

"""Putting the training rows, the test rows and any others together from their cells."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import torch

from splitaudit_core.data.tables.columns import OTHER
from splitaudit_core.data.tables.reading.cells import Cells
from splitaudit_core.data.tables.reading.features import column_values, learn_column
from splitaudit_core.data.tables.reading.files import held_out_file, training_file
from splitaudit_core.data.tables.reading.formats import read_cells
from splitaudit_core.data.tables.reading.labels import labels_like, learn_labels, to_array
from splitaudit_core.data.tables.reading.names import find_column, guess_label, is_row_index, named_like
from splitaudit_core.data.tables.reading.numbers import Numbers
from splitaudit_core.data.tables.reading.table import Table, TablePart
from splitaudit_core.errors import InputError


def read_table(source: Path, label: str | int | None, ignore: Sequence[str], categories: Sequence[str]) -> Table:
    notes: list[str] = []
    table = _training(training_file(source), label, ignore, categories, notes)
    test = _test(path, table, notes) if (path := held_out_file(source)) else None
    return replace(table, test=test, notes=tuple(notes))


def read_like(source: Path, table: Table) -> TablePart:
    return _like(training_file(source), table, [])


def _training(
    path: Path, label: str | int | None, ignore: Sequence[str], categories: Sequence[str], notes: list[str]
) -> Table:
    cells = read_cells(path, [label] if isinstance(label, str) else [], notes)
    names = tuple(cells.frame.columns)
    if not cells.has_header:
        notes.append(f'found no header in {path.name}, so its columns are called "{names[0]}" to "{names[-1]}"')
    ignored = {find_column(cells, each, "data.ignore") for each in ignore}
    listed = {find_column(cells, each, "data.categories") for each in categories}
    target = guess_label(cells, ignored, notes) if label is None else find_column(cells, label, "data.label")
    if target in ignored:
        raise InputError(f'the column "{target}" of {path} is both data.label and in data.ignore: take it out of one')
    labels = learn_labels(cells, target, notes, guessed=label is None, as_categories=target in listed)
    numbers = Numbers(_labelled(cells, labels, notes))
    columns, values = [], []
    for name in names:
        if name == target or name in ignored:
            continue
        if is_row_index(cells, name):
            notes.append(f'left out the column "{name}", which is a row index')
        elif learned := learn_column(numbers, name, notes, as_categories=name in listed):
            columns.append(learned[0])
            values.append(learned[1].cast(pl.Float32))
    if not columns:
        reasons = "".join(f"; {note}" for note in notes if note.startswith("left out the column"))
        raise InputError(f'{path} has no column to learn from besides the label, "{target}"{reasons}')
    train = TablePart(_tensor(values), to_array(labels.drop_nulls()))
    return Table(tuple(columns), target, train, None, (), names)


def _test(path: Path, table: Table, notes: list[str]) -> TablePart:
    test = _like(path, table, notes)
    if test.labels is None:
        raise InputError(
            f'{path} has no labels in a column "{table.label}": add them, '
            "or give the training file as data.source to have a part of it held out"
        )
    for column, values in zip(table.columns, test.values.T, strict=True):
        if column.categories and not column.other and (unseen := int((values == OTHER).sum())):
            notes.append(f'the column "{column.name}" has categories that training lacks in {_rows(unseen, path)}')
    return test


def _like(path: Path, table: Table, notes: list[str]) -> TablePart:
    cells = named_like(read_cells(path, table.names or [table.label], notes), table, notes)
    labels = None
    if table.label in cells.frame and table.train.labels is not None:
        found = labels_like(cells, table.label, table.train.labels)
        if found.count():
            cells, labels = _labelled(cells, found, notes), to_array(found.drop_nulls())
    numbers = Numbers(cells)
    return TablePart(_tensor([column_values(numbers, column).cast(pl.Float32) for column in table.columns]), labels)


def _labelled(cells: Cells, labels: pl.Series, notes: list[str]) -> Cells:
    if not labels.has_nulls():
        return cells
    first = cells.place(labels.is_null().arg_true()[0])
    notes.append(f"left out {_rows(labels.null_count(), cells.path)} without a label, starting with {first}")
    return cells.only(labels.is_not_null())


def _rows(count: int, path: Path) -> str:
    return f"{count:,} row{'s' * (count != 1)} of {path.name}"


def _tensor(columns: list[pl.Series]) -> torch.Tensor:
    return torch.from_numpy(np.stack([column.to_numpy() for column in columns], axis=1))

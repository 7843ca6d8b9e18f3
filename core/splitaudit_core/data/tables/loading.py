"""A data set of rows, from a table's files or from an array of features."""

from pathlib import Path
from typing import Any

from torch import Tensor

from splitaudit_core.data.images.pixels import loaded
from splitaudit_core.data.reading.dataset import Dataset, Reading, labelled_sets, training_rows
from splitaudit_core.data.reading.npz import describe, parts_of, to_numbers
from splitaudit_core.data.stored import Stored
from splitaudit_core.data.tables.columns import Column
from splitaudit_core.data.tables.format import FeatureFormat, TableFormat
from splitaudit_core.data.tables.reading import read_like, read_table
from splitaudit_core.errors import InputError


def table_dataset(source: str, reading: Reading) -> Dataset:
    reading.refuse_all_but("table", "label", "ignore", "categories")
    table = read_table(Path(source), reading.label, reading.ignore, reading.categories)
    parts = [part for part in (table.train, table.test) if part]
    labels = [part.labels for part in parts if part.labels is not None]
    sets = labelled_sets(source, [part.values for part in parts], labels, reading)
    train = loaded(sets[0].data)
    return Dataset(*sets, TableFormat.of(table.columns, train), table.notes)


def auxiliary_rows(source: str, victim_source: str, reading: Reading) -> Stored:
    """`reading` is that of the victim's source, whose columns these must have."""
    table = read_table(Path(victim_source), reading.label, reading.ignore, reading.categories)
    part = read_like(Path(source), table)
    return training_rows(part.values, has_labels=source == victim_source, has_test_part=table.test is not None)


def feature_dataset(source: str, arrays: dict[str, Any], reading: Reading) -> Dataset:
    reading.refuse_all_but("features")
    sets = labelled_sets(source, _features(source, arrays), list(parts_of(arrays, "y").values()), reading)
    train = loaded(sets[0].data)
    gaps = train.isnan().any(0).tolist()
    columns = [Column(name=f"column {place}", missing=missing) for place, missing in enumerate(gaps, start=1)]
    return Dataset(*sets, FeatureFormat.of(columns, train))


def auxiliary_features(source: str, arrays: dict[str, Any], like: Dataset) -> Stored:
    if (found := (features := _features(source, arrays)[0]).shape[1]) != (wanted := like.train.data.shape[1]):
        raise InputError(f"{source} has {found} features a row, and data.source has {wanted}")
    return training_rows(features, has_labels="y_train" in arrays, has_test_part="y_test" in arrays)


def _features(source: str, arrays: dict[str, Any]) -> list[Tensor]:
    if (train := arrays["x_train"]).ndim != 2:
        raise InputError(f"{source}: features must be shaped rows x features, and x_train is {describe(train)}")
    return to_numbers(source, arrays, may_lack=True)

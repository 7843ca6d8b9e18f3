"""A table once it is read."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from splitaudit_core.data.tables.columns import Column


@dataclass(frozen=True)
class TablePart:
    values: Tensor  # float32, rows by columns: a number, a category's index, OTHER, or NaN where missing.
    labels: np.ndarray | None  # int64 if all are whole numbers, or else text with one spelling for each class.


@dataclass(frozen=True)
class Table:
    columns: tuple[Column, ...]
    label: str
    train: TablePart
    test: TablePart | None
    notes: tuple[str, ...]
    names: tuple[str, ...] = ()  # All the training file's columns, by which a file without a header is read.

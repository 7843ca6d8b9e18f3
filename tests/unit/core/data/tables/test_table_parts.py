"""A table's label, and the test rows and further rows that go with it."""

import numpy as np
import pytest

from splitaudit_core.data.tables.columns import OTHER
from splitaudit_core.data.tables.reading import read_like, read_table
from splitaudit_core.errors import InputError
from tables import CLEAN, HEADER, ROWS, assert_same, noted, with_cell


@pytest.mark.parametrize("label", ["Class", " class ", 2, "2", None])
def test_choosing_the_label(save, label):
    table = read_table(save("a,Class,b\n1,3.0,0\n2,-1,1\n"), label)
    assert table.label == "Class"
    np.testing.assert_array_equal(table.train.labels, np.array([3, -1], np.int64), strict=True)


@pytest.mark.parametrize("label", ["result", 0, 6])
def test_a_label_that_is_not_there(save, label):
    with pytest.raises(InputError, match=r'data\.label.*from 1 to 5, or one of "age", "income"'):
        read_table(save(CLEAN), label)


def test_rows_without_a_label_are_counted(save):
    table = read_table(save(with_cell(3, 4, "?")), "outcome")
    assert table.train.values[:, 0].tolist() == [int(row[0]) for row in ROWS[:3] + ROWS[4:]]
    assert table.notes == ("left out 1 row of table.csv without a label, starting with line 5",)


def test_test_rows_are_matched_by_name_whatever_their_order_and_case(save, tmp_path):
    save(CLEAN, "train.csv")
    save([[cell.upper() for cell in reversed(row)] for row in [HEADER, *ROWS]], "Val.tsv")
    table = read_table(tmp_path, "outcome")
    assert_same(table.test, table.train)


def test_a_category_that_training_lacks(save, tmp_path):
    save(CLEAN, "train.csv")
    save(with_cell(0, 2, "Oslo"), "test.csv")
    table = read_table(tmp_path, "outcome")
    assert table.test.values[0, 2] == OTHER
    assert noted(table, "1 row of test.csv")


@pytest.mark.parametrize(
    ("test", "message"),
    [
        (CLEAN.replace("city", "town"), 'lacks the training rows\' column "city"'),
        ([row[:-1] for row in [HEADER, *ROWS]], 'no labels in a column "outcome"'),
        ([row[:2] for row in ROWS], "has 2 columns, and the training rows have 5"),
        (with_cell(1, 0, "old"), 'line 3, column "age": "old" is not a number'),
    ],
    ids=range(4),
)
def test_test_rows_that_do_not_fit(save, tmp_path, test, message):
    save(CLEAN, "train.csv")
    save(test, "test.csv")
    with pytest.raises(InputError, match=r"test\.csv.*" + message):
        read_table(tmp_path, "outcome")


@pytest.mark.parametrize("header", [[HEADER], []])
def test_more_rows_without_labels(save, tmp_path, header):
    table = read_table(save(CLEAN), "outcome", ignore=["income"])
    save([row[:-1] for row in header + ROWS], "train.csv")
    save("never read", "test.csv")
    part = read_like(tmp_path, table)
    np.testing.assert_array_equal(part.values, table.train.values)
    assert part.labels is None


def test_two_training_files_are_refused(save, tmp_path):
    save(CLEAN, "train.csv")
    save(CLEAN, "train.tsv")
    with pytest.raises(InputError, match=r"both train\.csv and train\.tsv"):
        read_table(tmp_path, None)

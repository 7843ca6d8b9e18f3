"""How a table's cells become numbers and categories."""

import json
import re

import numpy as np
import pytest

from splitaudit_core.data.tables.columns import OTHER, Column
from splitaudit_core.data.tables.reading import read_like, read_table
from tables import HEADER, ROWS, noted, one_column


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.234", "987"], [1.234, 987]),
        (["1,234", "1,234,567"], [1234, 1234567]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["\N{MINUS SIGN}2", "+1e2", ".5"], [-2, 100, 0.5]),
        (["1", "NA", "None", "?", "nan", "-", ""], [1, *[np.nan] * 6]),
        (["TRUE", "False", "NA"], [1, 0, np.nan]),
        (["1970-01-03", "1970-01-01T06:00:00Z", "1970-01-01 14:00+02:00", ""], [2, 0.25, 0.5, np.nan]),
    ],
)
def test_numbers(save, cells, expected):
    table = read_table(save(one_column(cells)), "label")
    assert table.columns[0].categories is None
    np.testing.assert_array_equal(table.train.values[:, 0], np.float32(expected))


def test_other_columns_show_which_mark_is_the_decimal_one(save):
    assert read_table(save("a;b;y\n1.234;0,5;0\n987;1,5;1\n"), "y").train.values.tolist() == [[1234, 0.5], [987, 1.5]]
    assert read_table(save('a,b,y\n"1,234",0.5,0\n987,1.5,1\n'), "y").train.values[:, 0].tolist() == [1234, 987]


def test_none_and_na_are_categories_among_words(save):
    table = read_table(save(one_column(["EU", "NA", "None", "?", "EU"])), "label")
    assert table.columns[0] == Column(name="x", categories=("EU", "NA", "None"), missing=True)
    assert noted(table, '"NA"') and noted(table, '"None"')


def test_categories_are_sorted_as_scikit_learn_sorts_them(save):
    table = read_table(save(one_column(["apple", "Pear", "apple", "Fig"])), "label")
    assert table.columns[0].categories == ("Fig", "Pear", "apple")


def test_the_commonest_spelling_does_not_decide_the_order(save):
    words = ["no", "no", "No", "YES", "YES", "yes"]
    table = read_table(save([["x", "label"], *zip(words, words, strict=True)]), "label")
    assert table.train.values[:, 0].tolist() == [0, 0, 0, 1, 1, 1]
    assert np.unique(table.train.labels, return_inverse=True)[1].tolist() == [0, 0, 0, 1, 1, 1]


def test_numbers_as_categories(save):
    table = read_table(save(one_column(["10", "2", "2.0", ""])), "label", categories=["X"])
    assert table.columns[0] == Column(name="x", categories=("2", "10"), missing=True)
    np.testing.assert_array_equal(
        read_like(save(one_column(["10.0", "3", "x", ""])), table).values[:, 0], [1, OTHER, OTHER, np.nan]
    )
    mixed = read_table(save(one_column(["1", "2", "3+"])), "label", categories=["x"])
    assert mixed.columns[0].categories == ("1", "2", "3+")


def test_only_the_commonest_categories_are_kept(save):
    common = [f"c{index:03}" for index in range(256)]
    table = read_table(save(one_column(["a rare one", *common, *common])), "label")
    assert table.columns[0] == Column(name="x", categories=tuple(common), other=True)
    assert table.train.values[:3, 0].tolist() == [OTHER, 0, 1]


def test_columns_of_no_use_are_left_out_with_a_note(save):
    rows = [[f"user-{index}", "same", "", *row] for index, row in enumerate(ROWS)]
    table = read_table(save([["user", "constant", "blank", *HEADER], *rows]), "outcome", ignore=["Income "])
    assert [column.name for column in table.columns] == ["age", "city", "member"]
    assert [re.findall('"(.*)"', note) for note in table.notes] == [["user"], ["constant"], ["blank"]]


def test_a_nested_column_can_be_ignored(save):
    lines = "".join(json.dumps({"tags": [index], "a": index, "y": index}) + "\n" for index in range(2))
    assert read_table(save(lines, "t.jsonl"), "y", ignore=["tags"]).columns == (Column(name="a"),)

"""Reading tables: the clean file's result however it was saved, or a message that names the cause."""

import csv
import gzip
import io
import json
import random
import re
import subprocess
import sys
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

from splitaudit_core.data.tables.columns import OTHER, Column
from splitaudit_core.data.tables.reading import is_table, read_like, read_table
from splitaudit_core.errors import InputError
from splitaudit_core.runtime import memory

HEADER = ["age", "income", "city", "member", "outcome"]
CITIES = ("Lyon", "New York", "Zürich")


def people(count=40, seed=0):
    draw = random.Random(seed)
    return [
        [
            str(draw.randint(18, 80)),
            f"{draw.uniform(500, 90_000):.2f}",
            draw.choice([*CITIES, ""]),
            draw.choice(["true", "false"]),
            draw.choice(["No", "Yes"]),
        ]
        for _ in range(count)
    ]


ROWS = people()


def as_text(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


CLEAN = as_text([HEADER, *ROWS])


def changed(column, change, rows=ROWS):
    return [[change(cell) if index == column else cell for index, cell in enumerate(row)] for row in rows]


def with_cell(row, column, value):
    rows = [list(each) for each in ROWS]
    rows[row][column] = value
    return as_text([HEADER, *rows])


def one_column(cells):
    """Beside a column that is always of use."""
    rows = [[cell, index, "ab"[index % 2]] for index, cell in enumerate(cells)]
    return [["x", "count", "label"], *rows]


@pytest.fixture
def save(tmp_path):
    def save(content, name="table.csv"):
        content = as_text(content) if isinstance(content, list) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def assert_same(part, expected):
    np.testing.assert_array_equal(part.values, expected.values)
    np.testing.assert_array_equal(part.labels, expected.labels)


def noted(table, words):
    return any(words in note for note in table.notes)


def test_a_clean_table(save):
    table = read_table(save(CLEAN), "outcome")
    assert table.columns == (
        Column(name="age"),
        Column(name="income"),
        Column(name="city", categories=CITIES, missing=True),
        Column(name="member"),
    )
    expected = [
        [float(age), float(income), CITIES.index(city) if city else np.nan, member == "true"]
        for age, income, city, member, _ in ROWS
    ]
    np.testing.assert_array_equal(table.train.values.numpy(), np.array(expected, np.float32), strict=True)
    assert table.train.labels.tolist() == [row[-1] for row in ROWS]
    assert (table.label, table.test, table.notes) == ("outcome", None, ())


GERMAN = changed(1, lambda cell: f"{float(cell):_.2f}".replace(".", ",").replace("_", "."))
SAVED = {
    "decimal commas": as_text([HEADER, *changed(1, lambda cell: cell.replace(".", ","))], delimiter=";"),
    "quoted decimal commas": as_text([HEADER, *changed(1, lambda cell: cell.replace(".", ","))]),
    "points between thousands": as_text([HEADER, *GERMAN], delimiter=";"),
    "commas between thousands": as_text([HEADER, *changed(1, lambda cell: f"{float(cell):,.2f}")]),
    "spaces between thousands": as_text([HEADER, *changed(1, lambda cell: f"{float(cell):,.2f}".replace(",", "\xa0"))]),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "spaces": CLEAN.replace(",", " , ").replace("\n", " \n"),
    "quotes": as_text([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "spaces before quotes": as_text([HEADER, *ROWS], quoting=csv.QUOTE_ALL).replace(",", ", "),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "trailing separators below the header": as_text([HEADER, *([*row, ""] for row in ROWS)]),
    "trailing separator in the header": as_text([[*HEADER, ""], *ROWS]),
    "title": "Customers, by city\n\n" + CLEAN,
    "padded title": "Customers,,,,\nExported,2024-01-31,,,\n,,,,\n" + CLEAN,
    "title and semicolons": "Customers, 2024\n" + as_text([HEADER, *GERMAN], delimiter=";"),
    "sep line": "\ufeffsep=;\r\n" + CLEAN.replace(",", ";"),
    "repeated header": as_text([HEADER, *ROWS[:9], HEADER, *ROWS[9:]]),
    "index": as_text([["", *HEADER], *([index, *row] for index, row in enumerate(ROWS))]),
    "index read again": as_text([["Unnamed: 0", *HEADER], *([index, *row] for index, row in enumerate(ROWS))]),
    "accents apart from their letters": CLEAN.replace("ü", "u\u0308"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "question marks": as_text([HEADER, *changed(2, lambda cell: cell or "?")]),
    "some rows in capitals": as_text([HEADER, *([cell.upper() for cell in row] for row in ROWS[:6]), *ROWS[6:]]),
    "a total": CLEAN + "Total,123456.78,,,\n",
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it(save, way):
    clean, table = read_table(save(CLEAN), "outcome"), read_table(save(SAVED[way]), "outcome")
    assert table.columns == clean.columns
    assert_same(table.train, clean.train)
    assert_same(read_like(save(SAVED[way]), clean), clean.train)


@pytest.mark.parametrize("name", ["t.jsonl", "t.NDJSON", "t.jsonl.gz", "t[1].parquet", "t.csv.gz", "t.data"])
def test_every_format_gives_the_same(save, tmp_path, name):
    frame = pl.read_csv(CLEAN.encode())
    if name.endswith(".parquet"):
        frame.write_parquet(tmp_path / name)
    else:
        text = frame.write_ndjson() if "json" in name.lower() else CLEAN
        save(gzip.compress(text.encode()) if name.endswith(".gz") else "\ufeff" + text, name)
    clean, table = read_table(save(CLEAN), None), read_table(tmp_path / name, None)
    assert table.columns == clean.columns
    assert_same(table.train, clean.train)


def test_parquet_types(tmp_path):
    columns = {
        "day": [date(1970, 1, 2), date(1970, 1, 4)],
        "time": [datetime(1970, 1, 1, 12, tzinfo=UTC), datetime(1970, 1, 3, tzinfo=UTC)],
        "price": [Decimal("1.125"), Decimal("2.500")],
        "size": [float("nan"), 1.0],
        "kind": pl.Series(["b", "a"], dtype=pl.Categorical),
        "y": [True, False],
    }
    pl.DataFrame(columns).write_parquet(tmp_path / "t.pq")
    table = read_table(tmp_path / "t.pq", None)
    np.testing.assert_array_equal(table.train.values, [[1, 0.5, 1.125, np.nan, 1], [3, 2, 2.5, 1, 0]])
    assert table.train.labels.tolist() == ["true", "false"]


def test_files_in_the_style_of_adult(save, tmp_path):
    rows = changed(2, lambda cell: cell or "?")
    save("".join(", ".join(row) + "\n" for row in rows) + "\n", "train.csv")
    save("|1x3 Cross validator\n" + "".join(", ".join(row) + ".\n" for row in rows), "test.csv")
    table = read_table(tmp_path, None)
    assert [column.name for column in table.columns] == ["column 1", "column 2", "column 3", "column 4"]
    assert noted(table, 'the last column, "column 5"') and noted(table, "no header")
    assert_same(table.train, read_table(save(CLEAN), None).train)
    assert_same(table.test, table.train)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("a,x,p\nb,y,q\na,y,p\nb,x,q\n", ["column 1", "column 2"]),
        ("cap,stem,kind\na,x,p\nb,y,q\na,y,p\nb,x,q\n", ["cap", "stem"]),
        ("0,1,2,3\n5,2,7,0\n6,3,8,1\n7,2,7,0\n8,3,9,1\n", ["0", "1", "2"]),
        ("2019,2020,label\n5,2,0\n6,3,1\n7,2,0\n8,3,1\n", ["2019", "2020"]),
        ("column 1,column 2,kind\n5,2,0\n6,3,1\n7,2,0\n8,3,1\n", ["column 1", "column 2"]),
        ("1,5;2,5;0\n2,5;3,5;1\n3,5;1,5;0\n4,5;2,5;1\n", ["column 1", "column 2"]),
        (",,0\n1,2,1\n2,3,0\n3,4,1\n", ["column 1", "column 2"]),
        (" 1  20 0\n 2 300 1\n30   4 0\n 4   5 1\n", ["column 1", "column 2"]),
    ],
)
def test_a_header_is_told_from_a_first_row(save, text, names):
    table = read_table(save(text, "t.txt"), None)
    assert [column.name for column in table.columns] == names
    assert len(table.train.values) == 4


REFUSED = {
    'line 7, column "income": "ask Bob" is not a number': with_cell(5, 1, "ask Bob"),
    'line 2, column "age": "4O" is not a number': with_cell(0, 0, "4O"),
    '"12,5" is not a number': with_cell(5, 1, "12,5"),
    '"maybe" is not true or false': with_cell(5, 3, "maybe"),
    'line 5, column "income": "-inf" is infinite': with_cell(3, 1, "-inf"),
    '"1e39" is infinite, or too large': with_cell(3, 1, "1e39"),
    "line 42 has 4 fields, but most lines have 5": CLEAN + "1,2,Lyon,true\n",
    "line 42 has 6 fields, but most lines have 5": CLEAN + "1,2,Lyon,France,true,No\n",
    "line 1 has 4 fields": as_text([HEADER[1:], *ROWS]),
    "line 42: a quoted field does not end": CLEAN + '1,2,Lyon,true,"No\n1,2,Lyon,true,No\n',
    'columns 1 and 3 are both called "age"': CLEAN.replace("city", "age"),
    "save it as UTF-8 (": CLEAN.encode("utf-16"),
    "is not text in UTF-8": CLEAN.encode("cp1252"),
    "as UTF-16 does": CLEAN.replace("ü", "u").encode("utf-16-le"),
    "has no rows": "\n \n",
    "cannot both start with ^": CLEAN.replace("city", "^city$"),
    "no rows below its header": as_text([HEADER]),
    "only one column": "a\n1\n2\n",
    "only one class": as_text([HEADER, *changed(4, lambda _: "No")]),
    "no column to learn from": "a,b\n1,x\n1,y\n",
    "cannot tell whether line 1 is a header": "2019,2020,kind\n5,2,a\n6,3,b\n7,2,a\n8,3,b\n",
    '"1,234" could have a decimal mark or a thousands': one_column(["987", "1,234", "12,500"]),
    '"1.234" could have a decimal mark or a thousands': as_text(one_column(["987", "1.234"]), delimiter=";"),
    '"$5" is a number with a sign or a unit': one_column(["$5", "$7.50"]),
    '"0 kg" is a number with a sign or a unit': one_column([f"{index} kg" for index in range(30)]),
    '"01/02/2024" is a date in a form that is not read': one_column(["01/02/2024", "03/02/2024"]),
    '"2024-02-30" is not a date': one_column(["2024-01-01", "2024-01-02", "2024-02-30"]),
    '"one" is not a number': "a,y\n1,0\n2,1\n3,one\n4,0\n",
    "some of them fractions": "a,price\n1,0.5\n2,1.5\n3,0.5\n",
    "30 different values": [["a", "b"], *([index % 2, index] for index in range(30))],
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(save, message):
    with pytest.raises(InputError, match=r"table\.csv.*" + re.escape(message)):
        read_table(save(REFUSED[message]), None)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.xlsx", b"PK", "save it as CSV"),
        ("t.parquet", CLEAN, "as Parquet"),
        ("t.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-20], "cannot read"),
        ("t.jsonl", '{"a": 1, "y": 0}\n\n{"a": 2, "y"\n', "line 3 is not a JSON object"),
        ("t.jsonl", '{"a": [1], "y": 0}\n{"a": [2], "y": 1}\n', '"a" holds lists'),
        ("t.jsonl", '{"a": 1, "y": 0}\n{"a": "x", "y": 1}\n', 'row 2, column "a": "x" is not a number'),
        ("t.jsonl", "\n", "has no rows"),
    ],
    ids=range(7),
)
def test_refusals_of_other_formats(save, name, content, message):
    with pytest.raises(InputError, match=message):
        read_table(save(content, name), None)


def test_a_line_break_in_a_field_counts_as_a_line(save):
    with pytest.raises(InputError, match="line 5, column"):
        read_table(save('a,b,y\n1,"x\ny",0\n2,z,1\nq,z,0\n'), None)


def test_what_cannot_be_held_is_refused(save, monkeypatch):
    monkeypatch.setattr(memory, "_rooms", lambda: [(1000, "a limit")])
    with pytest.raises(InputError, match="use fewer rows"):
        read_table(save(CLEAN), None)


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


def test_what_counts_as_a_table(save, tmp_path):
    assert all(is_table(tmp_path / name) for name in ("a.CSV", "a.b.tsv.gz", "a.pq", "a.xlsx"))
    assert not any(is_table(tmp_path / name) for name in ("a.npz", "cifar10", "a.gz", ""))
    save(CLEAN, "train.csv")
    assert is_table(tmp_path)
    (tmp_path / "train").mkdir()  # Images, which the file lists.
    assert not is_table(tmp_path)


def test_two_training_files_are_refused(save, tmp_path):
    save(CLEAN, "train.csv")
    save(CLEAN, "train.tsv")
    with pytest.raises(InputError, match=r"both train\.csv and train\.tsv"):
        read_table(tmp_path, None)


def test_polars_is_not_imported_until_a_table_is_read():
    code = "import sys, splitaudit_core.data.tables.reading; sys.exit('polars' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)

"""Reading tables: the clean file's result however it was saved, or a message that names the cause."""

import csv
import gzip
import re
import subprocess
import sys
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

from splitaudit_core.data.tables.columns import Column
from splitaudit_core.data.tables.reading import is_table, read_like, read_table
from splitaudit_core.errors import InputError
from splitaudit_core.runtime import memory
from tables import CITIES, CLEAN, HEADER, ROWS, as_text, assert_same, changed, noted, one_column, with_cell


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


def test_what_counts_as_a_table(save, tmp_path):
    assert all(is_table(tmp_path / name) for name in ("a.CSV", "a.b.tsv.gz", "a.pq", "a.xlsx"))
    assert not any(is_table(tmp_path / name) for name in ("a.npz", "cifar10", "a.gz", ""))
    save(CLEAN, "train.csv")
    assert is_table(tmp_path)
    (tmp_path / "train").mkdir()  # Images, which the file lists.
    assert not is_table(tmp_path)


def test_polars_is_not_imported_until_a_table_is_read():
    code = "import sys, splitaudit_core.data.tables.reading; sys.exit('polars' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)

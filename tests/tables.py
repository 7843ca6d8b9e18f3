"""Small tables, and ways to vary them."""

import csv
import io
import random

import numpy as np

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


def assert_same(part, expected):
    np.testing.assert_array_equal(part.values, expected.values)
    np.testing.assert_array_equal(part.labels, expected.labels)


def noted(table, words):
    return any(words in note for note in table.notes)

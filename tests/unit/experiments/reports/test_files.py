import pytest

import splitaudit
from splitaudit.reports.drawing import in_parts
from splitaudit.reports.files import write_page
from splitaudit.reports.page import Chart, Page, Sheet

HOSTILE = "=<script>alert(1)</script> $\\bad{$ {{ 7 * 7 }}"


def test_users_text_stays_text(tmp_path):
    page = Page(
        title=HOSTILE,
        verdict=[HOSTILE],
        warnings=[HOSTILE],
        sheets=[Sheet(HOSTILE, [{HOSTILE: HOSTILE, "fidelity": 0.5}], "table.csv")],
        charts=[
            Chart("line", HOSTILE, HOSTILE, HOSTILE, {HOSTILE: [(1, 2, 0)]}),
            Chart("bars", "", "", "", {"a": [(HOSTILE, 2, 0)]}),
        ],
        config={HOSTILE: HOSTILE},
    )
    html = write_page(page, tmp_path).read_text()
    assert "<script" not in html
    assert "&lt;script&gt;alert(1)" in html
    assert "{{ 7 * 7 }}" in html
    assert (tmp_path / "table.csv").read_text(encoding="utf-8-sig").splitlines() == [
        f"'{HOSTILE},fidelity",
        f"'{HOSTILE},0.5",
    ]


def test_a_chart_with_too_many_lines_is_drawn_in_parts(tmp_path):
    lines = {f"attack {number}": [(1, number, 0), (2, number, 0)] for number in range(13)}
    parts = in_parts([chart := Chart("many", "Many", "x", "y", lines)])
    assert [len(part.lines) for part in parts] == [5, 5, 3]
    assert write_page(Page("", [], charts=[chart]), tmp_path).read_text().count("data:image/png") == 3


@pytest.mark.parametrize(
    ("content", "message"), [(None, "no finished run"), ("[1", "damaged"), ('{"format": 7}', "format 7")]
)
def test_a_folder_without_results_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "results.json").write_text(content)
    with pytest.raises(splitaudit.InputError, match=message):
        splitaudit.report(tmp_path)

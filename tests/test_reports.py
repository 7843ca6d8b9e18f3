import re

import pytest

import splitaudit
from splitaudit.reports.files import write_page
from splitaudit.reports.page import Chart, Page, Sheet
from support import attack_in_threads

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


def test_a_runs_report_is_one_offline_file_with_the_verdict_first(frozen, tmp_path):
    attacks = attack_in_threads(frozen({"name": "train", "fit": {"steps": 60}}), tmp_path)
    html = (tmp_path / "report.html").read_text()
    assert html.index(f"{attacks['train'].fidelity:.1%} of test images") < html.index("<img") < html.index("<table")
    assert {source[:14] for source in re.findall(r'(?:src|href)="([^"]*)"', html)} == {"data:image/png"}
    assert "train" in (tmp_path / "attacks.csv").read_text(encoding="utf-8-sig")


@pytest.mark.parametrize(
    ("content", "message"), [(None, "no finished run"), ("[1", "damaged"), ('{"format": 7}', "format 7")]
)
def test_a_folder_without_results_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "results.json").write_text(content)
    with pytest.raises(splitaudit.InputError, match=message):
        splitaudit.report(tmp_path)

"""The manual's own examples, as a reader would type them."""

import pytest

from manual import check_extending, follow, results_in
from support import ROOT


def test_the_examples_of_extending_work(tmp_path):
    check_extending(ROOT / "docs" / "extending.md", tmp_path)


@pytest.mark.slow
def test_the_example_of_a_sweep_works(tmp_path):
    follow(ROOT / "docs" / "sweeps.md", tmp_path)
    assert all(row["seeds"] == 2 for row in results_in(tmp_path / "runs" / "grid")["rows"])

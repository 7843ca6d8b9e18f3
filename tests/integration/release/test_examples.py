"""The manual's own examples, as a reader would type them."""

import pytest

from manual import check_extending, follow, results_in
from support import ROOT


def test_the_examples_of_extending_work(tmp_path):
    check_extending(ROOT / "docs" / "extending.md", tmp_path)
    (flag,) = results_in(tmp_path / "runs" / "own")["attacks"][0]["flags"]
    assert flag["reasons"] == ["it sends the same batch again"]


@pytest.mark.slow
def test_the_tutorial_ends_in_its_verdict(tmp_path):
    follow(ROOT / "docs" / "tutorial.md", tmp_path)
    assert results_in(tmp_path / "runs" / "audit")["verdict"] == "unsafe"


@pytest.mark.slow
def test_the_example_of_a_sweep_works(tmp_path):
    follow(ROOT / "docs" / "sweeps.md", tmp_path)
    assert all(row["seeds"] == 2 for row in results_in(tmp_path / "runs" / "grid")["rows"])

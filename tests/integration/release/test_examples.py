"""The manual's own examples, as a reader would type them."""

import pytest

from manual import follow, results_in
from support import ROOT


@pytest.mark.long
def test_the_examples_of_extending_work(tmp_path):
    output = follow(ROOT / "docs" / "extending.md", tmp_path)
    own = results_in(tmp_path / "runs" / "own")
    assert own["attacks"][0]["fidelity"] > 0.7
    assert own["defences"][0]["keep"] == 0.5
    assert own["cost"]["accuracy"] > 0.7
    assert "1 (784,)" in output
    assert results_in(tmp_path / "runs" / "in-memory")["attacks"][0]["fidelity"] > 0.9


@pytest.mark.long
def test_the_example_of_a_sweep_works(tmp_path):
    follow(ROOT / "docs" / "sweeps.md", tmp_path)
    assert all(row["seeds"] == 2 for row in results_in(tmp_path / "runs" / "grid")["rows"])

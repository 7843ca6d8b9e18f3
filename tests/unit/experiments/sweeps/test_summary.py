import statistics

import pytest

from splitaudit.config.loading import ConfigTables
from splitaudit.reports.files import write_page
from splitaudit.reports.of_sweep import sweep_page
from splitaudit.sweeps.outcomes import Outcome
from splitaudit.sweeps.summary import summarise
from support import read_csv


def test_the_summary_averages_completed_seeds_and_keeps_text_as_text(tmp_path):
    point, fidelities = {"data.source": "=cmd()"}, [0.5, 0.6, 0.9]
    outcomes = [
        Outcome(point=point, seed=seed, attack="gm", status="done", fidelity=f) for seed, f in enumerate(fidelities)
    ]
    outcomes.append(Outcome(point=point, seed=3, attack="gm", error="-1"))
    write_page(sweep_page(summarise(outcomes, ConfigTables.read({}, ())), tmp_path), tmp_path)
    (row,) = read_csv(tmp_path / "summary.csv")
    assert (row["data.source"], row["seeds"], row["failed"]) == ("'=cmd()", "3", "1")
    assert (float(row["fidelity_mean"]), float(row["fidelity_std"])) == pytest.approx(
        (2 / 3, statistics.stdev(fidelities))
    )
    assert read_csv(tmp_path / "outcomes.csv")[3]["error"] == "'-1"

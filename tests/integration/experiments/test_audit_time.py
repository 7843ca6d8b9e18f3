"""An audit that is cut short says what it knows, and a later one goes on from there."""

import json
import signal

import pytest

import splitaudit
from support import PATIENCE, all_gone, command, descendants, started, write_config

# No attack can pass these limits, so the audit has to run them all.
ENDLESS = {"cuts": [3], "queries": 10**7, "max_gain": 1, "min_inversion_mse": 1e-9, "max_inversion_ssim": 1}


def test_an_audit_that_runs_out_of_time_cannot_pass(frozen, tmp_path):
    settings = frozen(audit=ENDLESS, model={"public_weights": "none"})
    results = splitaudit.audit(settings, tmp_path, time="12s", progress=False)
    assert (results.verdict, results.stopped_by, results.deciding.stopped) == ("undecided", "time", True)
    assert results.deciding.reasons[0].startswith("the time was too short")
    assert "more --time" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_ctrl_c_leaves_a_report_and_the_next_audit_continues(frozen, tmp_path):
    file = write_config(tmp_path / "audit.toml", frozen(audit={"cuts": [3], "samples": 20}))
    arguments = "audit", file, "--out", (out := tmp_path / "audit"), "--quick"
    with started(*arguments) as audit:
        steps = (line for line in audit.stderr if line.startswith("["))
        first, _ = next(steps), next(steps)
        children = descendants(audit)
        audit.send_signal(signal.SIGINT)
        assert "report.html" in audit.stderr.read()
        assert audit.wait(PATIENCE) == 130
    assert all_gone(children)
    results = json.loads((out / "results.json").read_text())
    assert (results["verdict"], results["stopped_by"]) == ("undecided", "interrupt")
    assert "was interrupted" in (out / "report.html").read_text()

    again = command(*arguments, "--check")
    assert again.returncode == 3, again.stderr
    assert first.partition(" Now ")[2] not in again.stderr
    assert command(*arguments).stderr == "", "an audit with nothing to do announces nothing"

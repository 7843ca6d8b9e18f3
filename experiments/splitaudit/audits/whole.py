"""A whole audit: its verdicts, then a prescription if none passes, and last the figures that no verdict needed."""

from splitaudit.audits.prescribing.prescriber import Prescriber
from splitaudit.audits.results import AuditResults
from splitaudit.audits.runner import Audit
from splitaudit.runs.deadline import OutOfTime


def run_audit(audit: Audit) -> AuditResults:
    """Where the time runs out, or Ctrl-C is pressed, the results have what is known by then."""
    prescriber = Prescriber(audit)
    try:
        audit.judge_all()
        prescriber.search()
        audit.fill_in_figures()
    except OutOfTime:
        audit.stop = "time"
    except KeyboardInterrupt:
        audit.stop = "interrupt"
    return prescriber.added_to(audit.results())

"""The page for whatever a folder holds."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from splitaudit.audits.results import AuditResults
from splitaudit.evaluation.results import Results
from splitaudit.presets.reproduction import Reproduction
from splitaudit.reports.of_audit import audit_page
from splitaudit.reports.of_run import run_page
from splitaudit.reports.of_sweep import reproduction_page, sweep_page
from splitaudit.reports.page import Page
from splitaudit.sweeps.summary import SweepResults
from splitaudit_core.errors import InputError
from splitaudit_core.parties import read_versioned

KINDS: dict[str, tuple[type[BaseModel], Callable[[Any, Path], Page]]] = {
    "run": (Results, run_page),
    "sweep": (SweepResults, sweep_page),
    "audit": (AuditResults, audit_page),
    "reproduction": (Reproduction, reproduction_page),
}


def page_of(folder: Path) -> Page:
    path = folder / "results.json"
    try:
        fields = read_versioned(path)
        kind, make_page = KINDS[fields.get("kind", "run")]
        results = kind.model_validate(fields)
    except OSError as error:
        raise InputError(f"{folder} has no finished run, sweep or audit: results.json: {error.strerror}") from None
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{path} is damaged, or is not splitaudit's") from None
    return make_page(results, folder)

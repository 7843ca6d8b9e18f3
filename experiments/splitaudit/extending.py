"""What a user's own attack or defence builds on."""

from splitaudit_attacker.attacks import Attack, Findings
from splitaudit_attacker.fitting.loop import Examples, fit, fit_classifier
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.defences import Defence

__all__ = ["Attack", "Defence", "Examples", "Findings", "Workbench", "fit", "fit_classifier"]

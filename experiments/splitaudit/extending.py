"""What a user's own attack or defence builds on."""

from splitaudit_attacker.attacks import Attack, Findings
from splitaudit_attacker.fitting.loop import Examples, fit, fit_classifier
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.defences.base import Defence, Detector
from splitaudit_core.defences.parts import ClientPart, ServerPart

__all__ = [
    "Attack",
    "ClientPart",
    "Defence",
    "Detector",
    "Examples",
    "Findings",
    "ServerPart",
    "Workbench",
    "fit",
    "fit_classifier",
]

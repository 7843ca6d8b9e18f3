"""Measure how much of a model a malicious client can steal in split federated learning."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if sys.platform == "win32":  # The parties are forked, and are handed their sockets by descriptor.
    raise ImportError("splitaudit needs Linux or macOS. On Windows, install and run it in WSL")

from splitaudit.api import (
    attack,
    audit,
    client,
    cuts,
    demo,
    health,
    list_presets,
    load_surrogate,
    plan_audit,
    prepare,
    report,
    reproduce,
    run,
    score,
    server,
    sweep,
)
from splitaudit_core.errors import InputError, RunError

if TYPE_CHECKING:
    from splitaudit.extending import (
        Attack,
        ClientPart,
        Defence,
        Detector,
        Examples,
        Findings,
        ServerPart,
        Workbench,
        fit,
        fit_classifier,
    )

__all__ = [
    "Attack",
    "ClientPart",
    "Defence",
    "Detector",
    "Examples",
    "Findings",
    "InputError",
    "RunError",
    "ServerPart",
    "Workbench",
    "attack",
    "audit",
    "client",
    "cuts",
    "demo",
    "fit",
    "fit_classifier",
    "health",
    "list_presets",
    "load_surrogate",
    "plan_audit",
    "prepare",
    "report",
    "reproduce",
    "run",
    "score",
    "server",
    "sweep",
]


def __getattr__(name: str) -> object:
    """What extensions build on needs torch, so it is imported only when asked for."""
    if name in __all__:
        return getattr(import_module("splitaudit.extending"), name)
    raise AttributeError(f"module 'splitaudit' has no attribute {name!r}")

"""Measure how much of a model a malicious client can steal in split federated learning."""

from splitaudit.api import attack, client, demo, health, prepare, run, score, server, sweep
from splitaudit_core.errors import InputError, RunError

__all__ = ["InputError", "RunError", "attack", "client", "demo", "health", "prepare", "run", "score", "server", "sweep"]

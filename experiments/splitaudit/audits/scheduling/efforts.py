"""How hard an audit tries. It starts with the least effort, and spends more only where a verdict is still open."""

from dataclasses import dataclass, field
from typing import Any

EFFORT = "effort"  # In the point of a cell that has less than the audit's greatest.


@dataclass(frozen=True)
class Effort:
    name: str
    title: str
    most_queries: int | None = None
    fit: dict[str, Any] = field(default_factory=dict)
    decoder: dict[str, Any] = field(default_factory=dict)
    adapts: bool = True  # `adaptive` joins the attacks under a server-side defence. It has no short form.


BRIEF = Effort("brief", "a first look", 1_000, {"steps": 50, "cache": 2_000}, {"level": "L1", "steps": 60}, False)
SHORT = Effort("short", "short attacks", 2_000, {"steps": 200}, {"level": "L2", "steps": 200})
FULL = Effort("full", "full attacks")

SMALL_MODEL = 5_000_000  # Multiply-adds for one input. Starting the parties takes as long as its short attacks.


def efforts_for(macs: int, *, quick: bool, stop_early: bool) -> list[Effort]:
    efforts = [*[BRIEF] * (macs > SMALL_MODEL), SHORT, *[FULL] * (not quick)]
    return efforts if stop_early else efforts[-1:]

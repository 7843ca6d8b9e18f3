"""Turning cells into ordinary runs, each named by what it computes so that none is done twice.

Cells that differ only in their attacks form one group, whose attacks go into one run. There the server trains once and
branches for each. Groups that need the same frozen victim get it from a run of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from splitaudit.config.derived import victim_config
from splitaudit.config.identity import Identity, code_digest, short_name
from splitaudit.config.inputs import Inputs
from splitaudit.config.schema import Config
from splitaudit.evaluation.caveats import Caveat
from splitaudit.runs.prepare import Preparation
from splitaudit.sweeps.grid import Cell
from splitaudit_attacker.attacks import Attack


@dataclass
class Group:
    name: str
    config: Config
    victim_config: Config | None  # A run that trains the victim for this group and others.
    caveats: list[Caveat]  # From resolving its config, which its runs get resolved.
    attacks: dict[str, Attack] = field(default_factory=dict)  # By their ids within the sweep.
    members: list[tuple[Cell, dict[str, str]]] = field(default_factory=list)  # With each own id's id in the sweep.


def plan_groups(cells: Sequence[Cell], inputs: Inputs) -> list[Group]:
    """Group the cells, checking every one."""
    groups: dict[str, Group] = {}
    for cell in cells:
        preparation = Preparation(cell.config, inputs)
        config, identity = preparation.config, preparation.identity
        alone = victim_config(config, cell.train_at)
        name = run_name([identity | {"attack": None}, alone and alone.model.server_layers])
        if name not in groups:
            if alone and cell.train_at:
                Preparation(alone, inputs)
            groups[name] = Group(name, config, alone, preparation.caveats)
        ids = {attack.id: _id_in_sweep(attack, identity) for attack in config.attack}
        groups[name].attacks |= {ids[each.id]: each.model_copy(update={"id": ids[each.id]}) for each in config.attack}
        groups[name].members.append((cell, ids))
    return list(groups.values())


def run_name(work: object) -> str:
    """Other code may attack better with the same settings, so it reuses nothing."""
    return short_name([code_digest(), work])


def _id_in_sweep(attack: Attack, identity: Identity) -> str:
    settings: dict[str, Any] = identity["attack"][attack.id]
    if not attack.sends_queries:
        settings = settings | dict.fromkeys(("queries", "attackers", "start_epoch"))
    return f"{attack.id}@{short_name(settings)}"

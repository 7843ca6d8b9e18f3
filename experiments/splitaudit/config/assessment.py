"""What a fair verdict needs beyond the config's own entries: adapted attacks, and inversions at earlier epochs."""

from collections.abc import Sequence
from itertools import chain, count, product

from splitaudit.config.schema import Config
from splitaudit_attacker.attacks import Attack
from splitaudit_attacker.attacks.adaptive.attack import Adaptive
from splitaudit_attacker.attacks.probe.attack import Probe
from splitaudit_attacker.attacks.train import Train
from splitaudit_core.inversions import Inversion

LONGEST_STEM = 48  # An id has at most 64 characters.


def with_adapted_attacks(config: Config) -> Config:
    """Under a server-side defence, add `adaptive` and `probe` for each kind of attacker, and Train-ME as the floor."""
    asking = [attack for attack in config.attack if attack.sends_queries and not attack.needs_predictions]
    if not (config.assessment.adapt and asking and any(defence.on_server for defence in config.defence)):
        return config
    attacks: list[Attack] = list(config.attack)
    per_client = any(defence.per_client for defence in config.defence)
    # `adaptive` reads a decoy as `probe` would, and then goes further.
    kinds: dict[str, type[Attack]] = {"adaptive": Adaptive}
    kinds |= {} if any(each.has_decoy for each in config.defence) else {"probe": Probe}
    for holding in dict.fromkeys(map(_holding, asking)):
        alike = [attack for attack in asking if _holding(attack) == holding]
        queries = max(attack.queries for attack in alike)
        colluders = max(config.assessment.colluders if per_client else 1, *(attack.attackers for attack in alike))
        for name, kind in kinds.items():
            if not any(
                isinstance(each, kind) and (each.queries, each.attackers) == (queries, colluders) for each in alike
            ):
                entry = {"id": _unused_id(name, attacks), "queries": queries, "attackers": colluders}
                attacks.append(kind.model_validate(dict(holding) | entry))
    if not any(isinstance(attack, Train) for attack in attacks):
        samples = max((attack.samples for attack in attacks if isinstance(attack.samples, int)), default=None)
        attacks.append(Train(id=_unused_id("floor", attacks), samples=samples))
    return config.changed(attack=tuple(attacks))


def _holding(attack: Attack) -> tuple[tuple[str, object], ...]:
    samples = attack.samples or ("usual" if attack.needs_samples else None)
    return ("data", attack.data), ("samples", samples), ("shard", attack.shard), ("from_public", attack.from_public)


def with_training_inversions(config: Config) -> Config:
    """Repeat each inversion of the finished victim after 0, 1, 2, 4, 8... epochs. The early ones change most."""
    if not config.plan.inverts_training:
        return config
    inversions = list(config.inversion)
    epochs = [0, *(2**power for power in range((config.training.epochs - 1).bit_length()))]
    for finished, epoch in product([each for each in inversions if each.epoch is None], epochs):
        if not any(each == finished.model_copy(update={"id": each.id, "epoch": epoch}) for each in inversions):
            name = _unused_id(f"{finished.id[:LONGEST_STEM]}-epoch-{epoch}", inversions)
            inversions.append(finished.model_copy(update={"id": name, "epoch": epoch}))
    return config.changed(inversion=tuple(inversions))


def _unused_id(stem: str, entries: Sequence[Attack | Inversion]) -> str:
    taken, names = {entry.id.lower() for entry in entries}, (f"{stem}-{number}" for number in count(2))
    return next(name for name in chain([stem], names) if name.lower() not in taken)

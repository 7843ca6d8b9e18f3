"""The attacks and inversions of an audit."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from splitaudit.audits.results import Role
from splitaudit.audits.scheduling.efforts import BRIEF, FULL, Effort
from splitaudit.audits.settings import AttackerData, AuditSettings
from splitaudit.config.schema import Config
from splitaudit_attacker.attacks import Attack
from splitaudit_core.data.modality import Modality

Table = dict[str, Any]

PREFIX = "audit-"  # It only keeps these ids apart from the user's own.
OWN_ID = re.compile(rf"(?<!\S)(?:attacker-)?{PREFIX}([a-z0-9-]+)(?:@\w+)?(?![^\s:,])")
SSIM_WEIGHT, REFINE_STEPS = 1.5, 200
MOST_OPTIMISED = 512  # Rows. Each takes hundreds of passes, where a decoder takes one.


@dataclass(frozen=True)
class Entry:
    role: Role
    holding: AttackerData
    table: Table


def attack_entries(settings: AuditSettings, config: Config, samples: int, classes: int, effort: Effort) -> list[Entry]:
    """Of several with one name and holding, the last is the one that its control repeats."""
    entries = _all_entries(settings, config, samples, classes, effort)
    if effort is not BRIEF:
        return list(entries)
    return [
        each for each in entries if each.role == "floor" or (each.role != "curve" and each.holding == settings.attacker)
    ]


def _all_entries(
    settings: AuditSettings, config: Config, samples: int, classes: int, effort: Effort
) -> Iterator[Entry]:
    quick, queries = effort is not FULL, min(settings.queries, effort.most_queries or settings.queries)
    held, other = {"samples": samples}, {"data": settings.auxiliary} if settings.auxiliary else {}

    def entry(role: Role, name: str, title: str, **keys: Any) -> Entry:
        holding: AttackerData = (
            "training-images" if "samples" in keys else "other-images" if "data" in keys else "no-data"
        )
        table: Table = {"name": name, "id": PREFIX + title, "queries": queries}
        table |= {"memory_gb": settings.memory_gb} if name in ("probe", "distil") else {}
        return Entry(role, holding, table | ({"fit": dict(effort.fit)} if quick else {}) | keys)

    for divisor in (10,) if quick else (100, 10):
        if (budget := queries // divisor) >= min(100, 2 * classes):
            yield entry("curve", "probe", f"probe-{budget}", queries=budget)
    holdings: dict[AttackerData, Table] = {"no-data": {}, "other-images": other, "training-images": held | other}
    if config.public_weights:
        yield entry("floor", "public", "floor-public")
    if config.public_weights and not quick:  # Weights that fine-tuning left far behind are a worse start than none.
        yield entry("attack", "probe", "probe-random-start", **holdings[settings.attacker], from_public=False)
        if settings.attacker == "training-images":
            yield entry("floor", "train", "floor-random-start", **held, from_public=False)
            yield entry("outsider", "naive", "outsider-random-start", **held, from_public=False)
    if config.server.predictions:
        yield entry("attack", "knockoff", "knockoff")
        if other:
            yield entry("attack", "knockoff", "knockoff-other-images", **other)
        yield entry("attack", "knockoff", "knockoff-training-images", **held, **other)
        yield entry("attack", "distil", "distil", **holdings[settings.attacker])
    yield entry("attack", "probe", "probe")
    yield entry("attack", "probe", "probe-training-images", **held)
    if other:
        yield entry("attack", "probe", "probe-other-images", **other)
        yield entry("attack", "probe", "probe-all-images", **held, **other)
    if not quick:
        yield entry("attack", "craft", "craft")
        yield entry("attack", "gm", "gm", **other)
    yield entry("floor", "train", "floor", **held)
    if settings.attacker == "training-images":  # With no labelled image, an outsider has nothing to train on.
        yield entry("outsider", "naive", "outsider", **held)


def against_decoy(entries: Iterable[Entry]) -> Iterator[Entry]:
    """An attack that only fits the answers can at best copy the decoy, which is where `adaptive` starts."""
    for entry in entries:
        if entry.role == "attack" and entry.table["name"] == "probe":
            renamed = {"name": "adaptive", "id": entry.table["id"].replace("probe", "adaptive")}
            yield replace(entry, table=entry.table | renamed)
        elif entry.table["name"] not in ("probe", "craft", "gm"):
            yield entry


def inversion_entries(modality: Modality, effort: Effort) -> list[Table]:
    """The decoder comes first."""
    decoder = {"name": "decoder", "id": PREFIX + "decoder", "images": (rows := modality.inverted_rows)}
    optimisation = {"name": "optimisation", "id": PREFIX + "optimisation", "images": min(rows, MOST_OPTIMISED)}
    if effort is not FULL:
        return [decoder | effort.decoder]
    if modality.kind != "images":
        return [decoder, optimisation]
    decoder |= {"refine_steps": REFINE_STEPS}
    # Each decoder does best by the measure that it is trained on, and each measure has a limit.
    return [decoder, decoder | {"id": PREFIX + "decoder-for-ssim", "ssim_weight": SSIM_WEIGHT}, optimisation]


def in_plain_words(text: str) -> str:
    """With a description in place of each of the suite's ids. A path to a log keeps its own."""

    def described(found: re.Match[str]) -> str:
        name, _, rest = found[1].partition("-")
        title = {"floor": "the floor's attack", "outsider": "the outsider", "decoder": "the decoder"}.get(name, name)
        return f"{title} ({rest.replace('-', ' ')}{' queries' * rest.isdigit()})" if rest else title

    return OWN_ID.sub(described, text)


def holding_of(attack: Attack) -> AttackerData:
    if attack.needs_samples or (attack.samples and (attack.takes_samples or attack.takes_data)):
        return "training-images"
    return "other-images" if attack.data and attack.takes_data else "no-data"

"""What makes two experiments the same one: their settings, and the contents of their files wherever those lie."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from splitaudit.config.schema import Config
from splitaudit_core.data.images.reading.files import ImageFiles
from splitaudit_core.data.stored import Stored
from splitaudit_core.extensions import source_of

Identity = dict[str, Any]  # A dumped config, with attacks by id and digests in place of paths.

CONTENTS = "contents:"
ENTRIES = ("attack", "inversion", "defence")
PACKAGES = ("splitaudit", "splitaudit_attacker", "splitaudit_client", "splitaudit_core", "splitaudit_server")


def digest(parts: Iterable[Stored | bytes]) -> str:
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, ImageFiles):
            for fingerprint in part.fingerprints():
                state.update(fingerprint)
        else:
            state.update(
                part.contiguous().flatten().view(torch.uint8).numpy().data if isinstance(part, Tensor) else part
            )
    return CONTENTS + state.hexdigest()


@cache
def code_digest() -> str:
    """Attacks and scoring may change under one version number, as in a clone that is being edited."""
    folders = [Path(import_module(package).__path__[0]) for package in PACKAGES]
    return short_name([digest(path.read_bytes() for path in sorted(folder.rglob("*.py"))) for folder in folders])


def identify(config: Config, *, data: str, model: Mapping[str, str], auxiliary: Callable[[str], str]) -> Identity:
    """`data` stands for its source, `model` for those keys of its table, and `auxiliary` for an auxiliary source."""
    identity = _dumped(config)
    identity["data"]["source"] = data
    identity["model"] |= model
    attacks, inversions, defences = (identity[kind].values() for kind in ENTRIES)
    for entry, attack in zip(attacks, config.attack, strict=True):
        entry["data"] = entry["data"] if attack.takes_data else None
    for entry in (*attacks, *inversions, *defences):
        entry |= {"data": auxiliary(entry["data"])} if entry.get("data") else {}
        if source := source_of(entry["name"]):
            entry["name"] = digest([source.read_bytes(), entry["name"].rpartition(":")[2].encode()])
    return identity


def with_new_keys(identity: Identity, config: Config, current: Identity) -> Identity:
    """An earlier release's identity of `config`, with the keys that came later at their defaults.

    Those that are worked out from others are taken from the `current` identity.
    """

    def filled(old: Any, defaults: Any) -> Any:
        if not (isinstance(old, dict) and isinstance(defaults, dict)):
            return old
        return defaults | {key: filled(value, defaults.get(key)) for key, value in old.items()}

    defaults = _dumped(config)
    defaults["model"]["behaviour"] = current["model"]["behaviour"]
    for key in defaults["attack"].keys() & current["attack"].keys():
        defaults["attack"][key]["public_fit"] = current["attack"][key]["public_fit"]
    for kind in ENTRIES:  # The run may have added entries of its own.
        defaults[kind] = {key: defaults[kind].get(key) for key in identity[kind]}
    return filled(identity, defaults)


def _dumped(config: Config) -> Identity:
    identity = config.model_dump(mode="json", exclude={"network"})  # Deadlines and limits change no result.
    identity["attack"] = {entry["id"]: entry for entry in identity["attack"]}
    identity["inversion"] = {entry["id"]: entry for entry in identity["inversion"]}
    identity["defence"] = {str(position): entry for position, entry in enumerate(identity["defence"])}
    return identity


def short_name(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old == new:
        return
    elif any(isinstance(value, dict) or str(value).startswith(CONTENTS) for value in (old, new)):
        yield f"{key} " + ("was added" if old is None else "was removed" if new is None else "has other contents")
    else:
        yield f"{key} was {old!r} and is now {new!r}"

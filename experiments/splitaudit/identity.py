"""What makes two experiments the same one: their settings, and the contents of their files wherever those lie."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from splitaudit.config import Config
from splitaudit_core.data.image_files import ImageFiles
from splitaudit_core.data.images import Pixels
from splitaudit_core.extensions import source_of

Identity = dict[str, Any]  # A dumped config, with attacks by id and digests in place of paths.

CONTENTS = "contents:"


def digest(parts: Iterable[Pixels | bytes]) -> str:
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


def identify(
    config: Config, *, data: str, model: str, behaviour: str, weights: str, images: Callable[[str], str]
) -> Identity:
    """`data`, `model` and `weights` stand for those files, and `images` gives the same for an auxiliary source."""
    identity = config.model_dump(mode="json", exclude={"network"})  # Deadlines and limits change no result.
    identity["data"]["source"] = data
    identity["model"] |= {"name": model, "behaviour": behaviour}
    identity["model"] |= {key: weights for key in ("weights", "start_from") if identity["model"][key]}
    for entry, attack in zip(identity["attack"], config.attack, strict=True):
        entry["data"] = entry["data"] if attack.takes_images else None
    for entry in (*identity["attack"], *identity["inversion"], *identity["defence"]):
        entry |= {"data": images(entry["data"])} if entry.get("data") else {}
        if source := source_of(entry["name"]):
            entry["name"] = digest([source.read_bytes(), entry["name"].rpartition(":")[2].encode()])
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

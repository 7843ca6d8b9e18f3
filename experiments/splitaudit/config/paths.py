"""The paths in a config, as people type them."""

import re
from collections.abc import Collection
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from splitaudit.config.schema import HUB, NOTHING_PUBLIC
from splitaudit_core.data.images.reading.named import NAMED
from splitaudit_core.errors import InputError

LISTS = ("attack", "inversion", "defence")
BACKSLASH_ADVICE = "write a path with / in place of each backslash, and in WSL write C:\\ as /mnt/c/"
BACKSLASH_OR_ESCAPE = re.compile(r"[\\\x00-\x1f]")  # In double quotes, the \n of data\new is a line break.


def absolute_path(path: str | PathLike[str], base: Path, key: str) -> Path:
    """`~` is expanded, and a relative path starts at `base`. `key` names the path in errors."""
    text = fspath(path)
    try:
        expanded = Path(text).expanduser() if text.startswith("~") else Path(text)
    except RuntimeError:
        raise InputError(
            f"{key}: {text} starts in the home folder of an unknown user. Write ~/{text[1:].lstrip('/')} for your own, "
            f"or ./{text} if the ~ is part of the name"
        ) from None
    try:
        if BACKSLASH_OR_ESCAPE.search(text) and not (base / expanded).exists():
            raise InputError(f"{key}: there is no {text!r}: {BACKSLASH_ADVICE}")
        return (base / expanded).resolve()
    except (OSError, RuntimeError) as error:  # The latter is for links that form a loop.
        raise InputError(f"{key}: cannot follow {text}: {error}") from None


def resolve_paths(tables: dict[str, Any], base: Path) -> None:
    """Make every path absolute, and drop those that are empty."""
    _resolve(tables.get("data"), "data.source", base, [*NAMED, ""])
    if isinstance(model := tables.get("model"), dict):
        _resolve_code(model, "model.name", base)
        _resolve(model, "model.weights", base)
        _resolve_weights(model, "model.start_from", base)
        if _says_none(model.get("public_weights")):
            model["public_weights"] = NOTHING_PUBLIC
        else:
            _resolve_weights(model, "model.public_weights", base)
    for kind in LISTS:
        for index, entry in enumerate(entries if isinstance(entries := tables.get(kind), list | tuple) else ()):
            _resolve(entry, f"{kind}.{index}.data", base, NAMED)
            _resolve_code(entry, f"{kind}.{index}.name", base)


def resolve_auxiliary(audit: object, base: Path) -> None:
    if isinstance(audit, dict) and _says_none(audit.get("auxiliary")):
        del audit["auxiliary"]
    _resolve(audit, "audit.auxiliary", base, NAMED)


def _resolve(table: object, key: str, base: Path, names: Collection[str] = ()) -> None:
    name = key.rpartition(".")[2]
    if isinstance(table, dict) and isinstance(value := table.get(name), str | PathLike) and value not in names:
        if value:
            path, lowered = absolute_path(value, base, key), str(value).lower()
            table[name] = lowered if lowered in names and not path.exists() else str(path)  # As in "MNIST".
        else:
            del table[name]


def _resolve_code(table: object, key: str, base: Path) -> None:
    if isinstance(table, dict) and isinstance(name := table.get("name"), str) and ":" in name:
        file, _, member = name.rpartition(":")
        if BACKSLASH_OR_ESCAPE.search(member):  # The colon is a drive's.
            raise InputError(f"{key}: {name!r} is not FILE.py:NAME: {BACKSLASH_ADVICE}")
        table["name"] = f"{absolute_path(file, base, key)}:{member}"


def _resolve_weights(model: dict[str, Any], key: str, base: Path) -> None:
    """They may be on the Hugging Face hub."""
    source = model.get(name := key.rpartition(".")[2])
    if not (isinstance(source, str) and source.startswith(HUB)):
        _resolve(model, key, base)
    elif (place := source.removeprefix(HUB)).startswith((".", "/", "~")) or BACKSLASH_OR_ESCAPE.search(place):
        model[name] = f"{HUB}{absolute_path(place, base, key)}"


def _says_none(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == NOTHING_PUBLIC

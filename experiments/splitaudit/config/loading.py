"""Reading a config, overriding its keys, and explaining what is wrong with it."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from splitaudit.audits.settings import AuditSettings
from splitaudit.config.assessment import with_adapted_attacks
from splitaudit.config.paths import BACKSLASH_ADVICE, absolute_path, resolve_auxiliary, resolve_paths
from splitaudit.config.paths import LISTS as LISTS
from splitaudit.config.schema import Config
from splitaudit_core.errors import InputError
from splitaudit_core.settings import Settings

ConfigSource = str | PathLike[str] | Mapping[str, Any]

CURLY_QUOTES = re.compile(r"[\u2018-\u201f\u00ab\u00bb]")
CURLY_ADVICE = 'it has curly quotes, as a word processor makes them: type straight ones (")'
# What may be wrong with a line that TOML refuses.
SYNTAX_ADVICE = {
    CURLY_QUOTES: CURLY_ADVICE,
    re.compile(r'"[^"]*\\'): f"in double quotes a backslash starts an escape, so {BACKSLASH_ADVICE}",
    re.compile(r"\\"): BACKSLASH_ADVICE,
    re.compile(r"[\u00a0\u2000-\u200b\u202f]"): "it has a non-breaking or invisible space: type plain ones",
}


class _AuditTable(Settings):
    audit: AuditSettings = AuditSettings()


@dataclass
class ConfigTables:
    """A config as it was written, before it is checked."""

    values: dict[str, Any]
    origin: str
    base: Path  # What its paths are relative to.

    @classmethod
    def read(cls, source: ConfigSource, overrides: Iterable[str]) -> Self:
        if isinstance(source, Mapping):
            tables = cls(copy_tables(source), "config", Path())
        else:
            path = absolute_path(source, Path(), "CONFIG") if str(source).startswith("~") else Path(source)
            tables = cls(_read_toml(path), str(source), path.parent)
        tables.override(overrides)
        resolve_auxiliary(tables.values.get("audit"), tables.base)
        return tables

    def override(self, overrides: Iterable[str]) -> None:
        for override in overrides:
            self.set(*_parse_override(override))

    def set(self, key: str, value: object) -> None:
        """Set a dotted key. In a list, its next part is an entry's id or position, or * for every entry."""
        *parents, name = key.split(".")
        tables: list[Any] = [self.values]
        for parent in parents:
            tables = [child for table in tables for child in _children(table, parent, key)]
        for table in tables:
            if not isinstance(table, dict):
                hint = f": name the entry, as in attack.craft.{name}" if isinstance(table, list) else ""
                raise InputError(f"{key}: {'.'.join(parents)} is not a table{hint}")
            table[name] = value

    def change(self, **tables: Mapping[str, Any]) -> None:
        """Set these keys of each table, and drop those whose value is None."""
        for name, keys in tables.items():
            table = self.values.get(name, {}) | copy_tables(keys)
            self.values[name] = {key: value for key, value in table.items() if value is not None}

    def copy(self) -> Self:
        return replace(self, values=copy_tables(self.values))

    def config(self) -> Config:
        if "sweep" in self.values:
            raise InputError(f"{self.origin} has a [sweep] table: run it with `splitaudit sweep`")
        self.audit()  # One file serves every command, and each of them checks all of it.
        self.values.pop("audit", None)
        resolve_paths(self.values, self.base)
        return with_adapted_attacks(self.validate(Config, self.values))

    def audit(self) -> AuditSettings:
        return self.validate(_AuditTable, {"audit": self.values.get("audit", {})}).audit

    def validate[SettingsT: Settings](self, kind: type[SettingsT], values: dict[str, Any]) -> SettingsT:
        try:
            return kind.model_validate(values)
        except ValidationError as error:
            raise InputError(
                "\n".join(f"{self.origin}: {_explain(kind, values, each)}" for each in error.errors())
            ) from None


def copy_tables(value: Any) -> Any:
    """Tables and lists are copied, but not a model that is among them."""
    if isinstance(value, Mapping):
        return {key: copy_tables(each) for key, each in value.items()}
    return [copy_tables(each) for each in value] if isinstance(value, list | tuple) else value


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    """A config from a TOML file or a mapping, with `key=value` overrides, and with every path made absolute."""
    return ConfigTables.read(source, overrides).config()


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text := path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}{_syntax_advice(text, error)}") from None


def _syntax_advice(text: str, error: tomllib.TOMLDecodeError) -> str:
    number = re.search(r"at line (\d+)", str(error))  # Else it is at the end of the file.
    line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
    code = line.partition(" #")[0]
    return next((f": {advice}" for pattern, advice in SYNTAX_ADVICE.items() if pattern.search(code)), "")


def _parse_override(override: str) -> tuple[str, object]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals):
        raise InputError(f"--set {override}: write KEY=VALUE, as in training.epochs=5")
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        if CURLY_QUOTES.match(text.lstrip("[ ")):
            raise InputError(f"--set {override}: {CURLY_ADVICE}") from None
        return key, text  # The shell has taken the quotes off a string.


def _children(table: object, label: str, key: str) -> list[Any]:
    if isinstance(table, dict):
        return [table.setdefault(label, [] if label in LISTS else {})]
    if not isinstance(table, list | tuple):
        return [table]
    entries = [
        entry
        for index, entry in enumerate(table)
        if isinstance(entry, dict) and label in (entry.get("id", entry.get("name")), str(index), "*")
    ]
    if not entries:
        raise InputError(f"{key}: no entry has the id or position {label}")
    return entries


def _explain(kind: type[Settings], values: dict[str, Any], problem: ErrorDetails) -> str:
    location = list(problem["loc"])
    if len(location) > 2 and location[0] in LISTS and location[2] == values[str(location[0])][location[1]].get("name"):
        del location[2]  # pydantic adds a built-in entry's name after its position.
    key = ".".join(map(str, location))
    match problem["type"]:
        case "extra_forbidden":
            close = difflib.get_close_matches(
                str(location[-1]), set(_known_keys(kind)) - {location[-1]}, n=1, cutoff=0.75
            )
            return f"unknown key {key}" + (f" (is it {close[0]}?)" if close else "")
        case "union_tag_invalid":
            tag, known = problem["ctx"]["tag"], problem["ctx"]["expected_tags"]
            return f"{key}.name: no {location[0]} is called {tag!r}; choose {known}"
        case "union_tag_not_found":
            return f"{key}.name is missing"
        case "tuple_type" if key in LISTS:
            return f"{key} must be a list: write [[{key}]], with double brackets"
        case "value_error":
            return problem["msg"].removeprefix("Value error, ")
    message = problem["msg"].replace("tuple", "list").removeprefix("Input ")
    return f"{key}: {message}, not {problem['input']!r}"


def _known_keys(kind: type[Settings]) -> list[str]:
    schema = kind.model_json_schema(mode="serialization")
    return [key for table in (schema, *schema.get("$defs", {}).values()) for key in table.get("properties", ())]

"""The config file: reading it, overriding keys and checking that they agree."""

import copy
import difflib
import tomllib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import Field, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails

from splitaudit.transfer import TransferSettings
from splitaudit_attacker.attacks import AnyAttack
from splitaudit_core.data.sources import NAMED
from splitaudit_core.errors import InputError
from splitaudit_core.models.architecture import BUILT_IN
from splitaudit_core.settings import (
    Augmentation,
    ComputeSettings,
    Count,
    Index,
    NetworkSettings,
    Positive,
    ServerSettings,
    Settings,
    TrainingSettings,
)

ConfigSource = str | PathLike[str] | Mapping[str, Any]
SettingsT = TypeVar("SettingsT", bound=Settings)


class DataSettings(Settings):
    source: str = "digits"
    mean: tuple[Annotated[float, Field(strict=True, ge=0, le=1)], ...] | None = None
    std: tuple[Annotated[Positive, Field(le=1)], ...] | None = None
    augment: tuple[Augmentation, ...] | None = None

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _one_for_all_channels(cls, value: object) -> object:
        return [value] if isinstance(value, int | float) else value


class ModelSettings(Settings):
    name: str = "vgg11"
    width: Positive = Field(1.0, le=8)
    weights: str | None = None
    server_layers: Count = 5


class Config(Settings):
    seed: Index = 0
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    training: TrainingSettings = TrainingSettings()
    compute: ComputeSettings = ComputeSettings()
    network: NetworkSettings = NetworkSettings()
    server: ServerSettings = ServerSettings()
    transfer: TransferSettings | None = None
    attack: tuple[AnyAttack, ...] = ()

    @property
    def pretrained(self) -> bool:
        return bool(self.model.weights) or self.training.epochs == 0

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        mode, epochs = self.training.mode, self.training.epochs
        if mode == "scratch" and self.model.weights:
            raise ValueError('training.mode "scratch" starts from random weights: set model.weights to ""')
        if epochs == 0 and (mode != "frozen" or (self.model.name in BUILT_IN and not self.model.weights)):
            raise ValueError("training.epochs is 0, which suits only a frozen model that is already trained")
        if (self.network.min_clients or 0) > (clients := self.training.clients):
            raise ValueError(f"network.min_clients is {self.network.min_clients}, but training.clients is {clients}")
        hostile, aggregation = self.training.hostile_clients, self.training.aggregation
        if clients < (least := {"trimmed-mean": 2 * hostile + 1, "krum": 2 * hostile + 3}.get(aggregation, 1)):
            raise ValueError(
                f'training.aggregation "{aggregation}" needs {least} clients to withstand {hostile} '
                f"(training.hostile_clients), and training.clients is {clients}"
            )
        # Folder names come from ids, and some file systems ignore case.
        for repeated, count in Counter(attack.id.lower() for attack in self.attack).items():
            if count > 1:
                raise ValueError(f'two attacks have the id "{repeated}": give each its own attack.id')
        for attack in self.attack:
            if attack.needs_predictions and not self.server.predictions:
                raise ValueError(f"attack.{attack.id} asks for predictions, which needs server.predictions = true")
            if mode != "frozen" and attack.start_epoch is not None and attack.start_epoch >= epochs:
                raise ValueError(f"attack.{attack.id}.start_epoch must be below training.epochs, which is {epochs}")
        return self


@dataclass
class ConfigTables:
    """A config as it was written, before it is checked."""

    values: dict[str, Any]
    origin: str
    base: Path  # What its paths are relative to.

    @classmethod
    def read(cls, source: ConfigSource, overrides: Iterable[str]) -> Self:
        if isinstance(source, Mapping):
            tables = cls(copy.deepcopy(dict(source)), "config", Path())
        else:
            tables = cls(_read_toml(Path(source)), str(source), Path(source).parent)
        for override in overrides:
            tables.set(*_parse_override(override))
        return tables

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

    def config(self) -> Config:
        if "sweep" in self.values:
            raise InputError(f"{self.origin} has a [sweep] table: run it with `splitaudit sweep`")
        _resolve_paths(self.values, self.base)
        return self.validate(Config, self.values)

    def validate(self, kind: type[SettingsT], values: dict[str, Any]) -> SettingsT:
        try:
            return kind.model_validate(values)
        except ValidationError as error:
            raise InputError("\n".join(f"{self.origin}: {_explain(kind, each)}" for each in error.errors())) from None


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    """A config from a TOML file or a mapping, with `key=value` overrides, and with every path made absolute."""
    return ConfigTables.read(source, overrides).config()


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def _parse_override(override: str) -> tuple[str, object]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals):
        raise InputError(f"--set {override}: write KEY=VALUE, as in training.epochs=5")
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return key, text  # The shell has taken the quotes off a string.


def _children(table: object, label: str, key: str) -> list[Any]:
    if isinstance(table, dict):
        return [table.setdefault(label, [] if label == "attack" else {})]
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


def _resolve_paths(tables: dict[str, Any], base: Path) -> None:
    def resolve(table: object, key: str, names: Collection[str] = ()) -> None:
        if isinstance(table, dict) and isinstance(value := table.get(key), str | PathLike) and value not in names:
            if value:
                table[key] = str((base / Path(value).expanduser()).resolve())
            else:
                del table[key]

    resolve(tables.get("data"), "source", [*NAMED, ""])
    resolve(model := tables.get("model"), "weights")
    if isinstance(model, dict) and isinstance(name := model.get("name"), str) and ":" in name:
        file, _, function = name.rpartition(":")
        model["name"] = f"{(base / Path(file).expanduser()).resolve()}:{function}"
    for attack in entries if isinstance(entries := tables.get("attack"), list | tuple) else ():
        resolve(attack, "data", NAMED)


def _explain(kind: type[Settings], problem: ErrorDetails) -> str:
    location = list(problem["loc"])
    if location[:1] == ["attack"] and len(location) > 2:
        del location[2]  # pydantic adds the attack's name after its position.
    key = ".".join(map(str, location))
    match problem["type"]:
        case "extra_forbidden":
            close = difflib.get_close_matches(str(location[-1]), _known_keys(kind), n=1, cutoff=0.75)
            return f"unknown key {key}" + (f" (is it {close[0]}?)" if close and close[0] != location[-1] else "")
        case "union_tag_invalid":
            return (
                f"{key}.name: no attack is called {problem['ctx']['tag']!r}; choose {problem['ctx']['expected_tags']}"
            )
        case "union_tag_not_found":
            return f"{key}.name is missing"
        case "tuple_type" if key == "attack":
            return "attack must be a list: write [[attack]], with double brackets"
        case "value_error":
            return problem["msg"].removeprefix("Value error, ")
    message = problem["msg"].replace("tuple", "list").removeprefix("Input ")
    return f"{key}: {message}, not {problem['input']!r}"


def _known_keys(kind: type[Settings]) -> list[str]:
    schema = kind.model_json_schema()
    return [key for table in (schema, *schema["$defs"].values()) for key in table["properties"]]

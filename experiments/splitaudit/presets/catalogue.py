"""Reading a preset, and bringing it to a scale."""

import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from splitaudit.config.loading import LISTS, ConfigTables, copy_tables
from splitaudit.sweeps.grid import Cell, Point, expand, sweep_settings
from splitaudit_core.data.images.reading.named import NAMED
from splitaudit_core.errors import InputError
from splitaudit_core.settings import Settings

FOLDER = Path(__file__).parent
PAPER_EPOCHS = 200
OWN_FOLDERS = ("facescrub", "imagenet")  # These cannot be downloaded.
Tables = dict[str, Any]


class Scale(Settings):
    about: str
    offline: bool = False
    first_points: bool = False  # Each axis of a grid keeps only its first value.
    config: Tables
    scratch: Tables = Field(default_factory=dict)
    entries: dict[str, dict[str, Tables]]
    most: dict[Literal["queries", "samples", "clients"], int] = Field(default_factory=dict)


class Description(Settings):
    """The [preset] table."""

    title: str
    show: tuple[str, ...]
    scales: dict[str, Tables] = Field(default_factory=dict)  # Laid over the preset's other tables.
    # By case, attack and figure: a value for each point of the case's grid at the paper's scale, shares in per cent.
    published: dict[str, dict[str, dict[str, list[float]]]] = Field(default_factory=dict)


SCALES = {name: Scale(**table) for name, table in tomllib.loads((FOLDER / "scales.toml").read_text("utf-8")).items()}


def preset_names() -> list[str]:
    names = {path.stem for path in FOLDER.glob("*.toml")} - {"scales"}
    return sorted(names, key=lambda name: (name.startswith("ressfl"), name[0] != "t", len(name), name))


class Preset:
    def __init__(
        self, name: str, scale: str, overrides: Iterable[str] = (), data: Mapping[str, Path] | None = None
    ) -> None:
        """`data` gives a file or folder in place of a data set's name."""
        self.name, self.scale_name = re.sub(r"[ _]", "", name.lower()), scale
        if self.name not in preset_names():
            raise InputError(f'there is no preset "{name}": choose from {", ".join(preset_names())}')
        if scale not in SCALES:
            raise InputError(f'there is no scale "{scale}": choose from {", ".join(SCALES)}')
        if unknown := [key for key in data or () if key not in (*NAMED, *OWN_FOLDERS)]:
            raise InputError(f"--data {unknown[0]}: choose from {', '.join([*NAMED, *OWN_FOLDERS])}")
        self._scale, self._data, self.overrides = SCALES[scale], data or {}, list(overrides)
        self._written = ConfigTables.read(FOLDER / f"{self.name}.toml", ())
        self.description = Description(**self._written.values.pop("preset"))
        values = copy_tables(_merged(self._scale.config, self._written.values))
        for case in values["sweep"]["cases"].values():
            if (values["training"] | case.get("training", {})).get("mode") == "scratch":
                case["training"] = case.get("training", {}) | self._scale.scratch
        values = copy_tables(_merged(values, self.description.scales.get(scale, {})))
        self._most = self._scale.most | values.pop("most", {})
        if self._scale.first_points:
            for table in (values["sweep"], *values["sweep"]["cases"].values()):
                table["grid"] = {key: each[:1] for key, each in table.get("grid", {}).items()}
        self.tables = ConfigTables(values, self.name, Path())
        self.tables.override(each for each in self.overrides if each.lstrip().startswith("sweep."))
        self.sources: dict[str, None] = {}  # The names of its data sets, once `cells` has been called.

    def cells(self) -> list[Cell]:
        settings = sweep_settings(self.tables)
        axes = {axis for case in settings.chosen_cases().values() for axis in settings.axes(case)}
        for key in map(_key_of, self.overrides):
            if key == "seed":
                raise InputError("--set seed: give a preset's seeds as a list, as in --set 'sweep.seeds=[1]'")
            if axis := next((axis for axis in axes if fnmatch(key, axis) or fnmatch(axis, key)), None):
                raise InputError(f"--set {key}: {self.name} varies that. Use --set 'sweep.grid={{\"{axis}\"=[...]}}'")
        return expand(self.tables, self._adjust)

    def runnable_cells(self) -> list[Cell]:
        cells = self.cells()
        for name in (name for name in self.sources if name in OWN_FOLDERS and name not in self._data):
            raise InputError(
                f"{self.name} needs your own copy of {name}: give --data {name}=FOLDER, or choose among its cases "
                f"({', '.join(self.tables.values['sweep']['cases'])}) with --set 'sweep.only=[\"CASE\"]'"
            )
        return cells

    def published(self) -> Iterator[tuple[dict[str, Any], str, str, float]]:
        """Each point, attack, figure and value that the paper gives."""
        settings = sweep_settings(self._written)
        for case, attacks in self.description.published.items():
            for attack, figures in attacks.items():
                for figure, values in figures.items():
                    for point, value in zip(settings.points(case, settings.cases[case]), values, strict=True):
                        yield point, attack, figure, value

    def _adjust(self, tables: ConfigTables, point: Point) -> None:
        for kind in LISTS:
            tables.values.setdefault(kind, [])
        self._shrink(tables.values)
        self._override(tables, point)
        self._fill_entries(tables.values)
        for table, key in ((tables.values["data"], "source"), *((each, "data") for each in tables.values["attack"])):
            if key in table:
                name = "digits" if self._scale.offline else table[key]
                self.sources[name], table[key] = None, str(self._data.get(name, name))

    def _shrink(self, values: Tables) -> None:
        """Bring what the preset asks for within the scale. The user's own values come later, and are left alone."""
        for table in (values["training"], *values["attack"]):
            table |= {key: min(table[key], most) for key, most in self._most.items() if key in table}
        final = ConfigTables(copy_tables(values), self.name, Path())
        final.override(each for each in self.overrides if _key_of(each) in ("training", "training.epochs"))
        match final.values["training"]:
            case {"epochs": int(epochs)} if epochs > 0:
                for attack in (each for each in values["attack"] if each.get("start_epoch", 0) >= epochs):
                    attack["start_epoch"] = attack["start_epoch"] * epochs // PAPER_EPOCHS

    def _override(self, tables: ConfigTables, point: Point) -> None:
        """A whole table or list that the user replaces still gets the grid's values."""
        for override in (each for each in self.overrides if not each.lstrip().startswith("sweep.")):
            tables.override([override])
            for axis in (axis for axis in point if axis.startswith(f"{_key_of(override)}.")):
                tables.set(axis, copy_tables(point[axis]))

    def _fill_entries(self, values: Tables) -> None:
        for kind in LISTS:
            defaults, entries = self._scale.entries.get(kind, {}), values[kind]
            if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
                raise InputError(f'--set {kind}: give a list of tables, as in {kind}=[{{name="NAME"}}]')
            entries[:] = [
                _merged(_merged(defaults.get("*", {}), defaults.get(str(entry.get("name")), {})), entry)
                for entry in entries
            ]
        if "queries" in self._most:
            for attack in values["attack"]:
                attack.setdefault("queries", self._most["queries"])


def _key_of(override: str) -> str:
    return override.partition("=")[0].strip()


def _merged(under: Tables, over: Tables) -> Tables:
    def pick(key: str) -> Any:
        both_tables = isinstance(under.get(key), dict) and isinstance(over.get(key), dict)
        return _merged(under[key], over[key]) if both_tables else over.get(key, under.get(key))

    return {key: pick(key) for key in under | over}

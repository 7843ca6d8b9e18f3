"""The [sweep] table, and the configs that it stands for."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict, Field

from splitaudit.config.loading import ConfigTables, copy_tables
from splitaudit.config.schema import Config
from splitaudit_core.errors import InputError
from splitaudit_core.settings import Count, Index, Settings

MAX_CELLS = 10_000
CASE = "case"
CUT = "model.server_layers"

Point = dict[str, Any]


class Case(Settings):
    """Its other keys are changes to the config."""

    model_config = ConfigDict(extra="allow")

    seeds: tuple[Index, ...] = ()
    grid: dict[str, Any] = Field(default_factory=dict)
    after: str | None = None


class SweepSettings(Settings):
    seeds: tuple[Index, ...] = ()
    grid: dict[str, Any] = Field(default_factory=dict)
    train_at: Count | None = None
    cases: dict[str, Case] = Field(default_factory=dict)
    only: tuple[str, ...] = ()

    def axes(self, case: Case) -> dict[str, list[Any]]:
        axes = dict(flattened(self.grid)) | dict(flattened(case.grid))
        for key, values in axes.items():
            if not isinstance(values, list | tuple) or not values:
                raise InputError(f"sweep.grid.{key} must be a list of the values to try, not {values!r}")
            if any(value in values[:index] for index, value in enumerate(values[:MAX_CELLS])):
                raise InputError(f"sweep.grid.{key} lists a value twice")
        if "seed" in axes:
            raise InputError("sweep.grid.seed: list seeds as sweep.seeds, so that results are averaged over them")
        return axes

    def points(self, name: str, case: Case) -> Iterator[Point]:
        axes = self.axes(case)
        for values in itertools.product(*axes.values()):
            yield ({CASE: name} if name else {}) | dict(zip(axes, values, strict=True))

    def chosen_cases(self) -> dict[str, Case]:
        """Those of `only`, and any that they start from. A sweep without cases has one with no name."""
        parents = {name: case.after for name, case in self.cases.items() if case.after is not None}
        if unknown := [name for name in (*self.only, *parents.values()) if name not in self.cases]:
            raise InputError(f'the sweep has no case "{unknown[0]}"; it has: {", ".join(self.cases) or "none"}')
        for name, parent in parents.items():
            if parent in parents or len(list(itertools.islice(self.points(parent, self.cases[parent]), 2))) > 1:
                raise InputError(f'sweep.cases.{name}.after: "{parent}" must be one point, and come after no other')
        wanted = {*self.only, *map(parents.get, self.only)} if self.only else set(self.cases)
        return {name: case for name, case in self.cases.items() if name in wanted} or {"": Case()}


class _SweepTable(Settings):
    sweep: SweepSettings = SweepSettings()


@dataclass(frozen=True, eq=False)
class Cell:
    """One point of the grid under one seed."""

    point: Point
    config: Config
    train_at: int | None = None
    after: str | None = None  # The case whose victim its training starts from.


def sweep_settings(tables: ConfigTables) -> SweepSettings:
    return tables.validate(_SweepTable, {"sweep": tables.values.get("sweep", {})}).sweep


def expand(tables: ConfigTables, adjust: Callable[[ConfigTables, Point], None] | None = None) -> list[Cell]:
    """`adjust` has the last word on each cell's tables."""
    settings, cells = sweep_settings(tables), []
    cases = settings.chosen_cases()
    seeds = {name: case.seeds or settings.seeds or (tables.values.get("seed", 0),) for name, case in cases.items()}
    if any(len(each) > 1 and len(set(each)) < len(each) for each in seeds.values()):
        raise InputError("sweep.seeds lists a seed twice, which would understate the spread")
    count = sum(len(seeds[name]) * math.prod(map(len, settings.axes(case).values())) for name, case in cases.items())
    if count > MAX_CELLS:
        raise InputError(f"the sweep has {count:,} cells, and the limit is {MAX_CELLS:,}")
    for name, case in cases.items():
        if case.after and not set(seeds[name]) <= set(seeds[case.after]):
            raise InputError(f'sweep.cases.{name} has a seed that "{case.after}", which it comes after, lacks')
        for point, seed in itertools.product(settings.points(name, case), seeds[name]):
            variant = tables.copy()
            variant.values.pop("sweep", None)
            for key, value in (*flattened(case.model_extra or {}), *point.items(), ("seed", seed)):
                if key != CASE:
                    variant.set(key, copy_tables(value))
            if adjust:
                adjust(variant, point)
            cells.append(Cell(point, variant.config(), settings.train_at, case.after))
    return cells


def flattened(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A dotted key means the same with or without quotes."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value

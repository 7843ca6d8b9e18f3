"""The [sweep] table, and the configs that it stands for."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from splitaudit.config import Config
from splitaudit.config_file import ConfigSource, ConfigTables, copy_tables
from splitaudit_core.errors import InputError
from splitaudit_core.settings import Count, Index, Settings

MAX_CELLS = 10_000


class SweepSettings(Settings):
    seeds: tuple[Index, ...] = ()
    grid: dict[str, Any] = {}  # noqa: RUF012  (pydantic copies it)
    train_at: Count | None = None


class _SweepTable(Settings):
    sweep: SweepSettings = SweepSettings()


@dataclass(frozen=True)
class Cell:
    """One point of the grid under one seed."""

    point: dict[str, Any]
    config: Config


def expand(source: ConfigSource, overrides: Iterable[str]) -> tuple[SweepSettings, list[Cell]]:
    tables = ConfigTables.read(source, overrides)
    settings = tables.validate(_SweepTable, {"sweep": tables.values.pop("sweep", {})}).sweep
    axes = dict(_axes(settings.grid))
    if "seed" in axes:
        raise InputError("sweep.grid.seed: list seeds as sweep.seeds, so that results are averaged over them")
    if len(set(settings.seeds)) < len(settings.seeds):
        raise InputError("sweep.seeds lists a seed twice, which would understate the spread")
    seeds = settings.seeds or (tables.values.get("seed", 0),)
    if (count := len(seeds) * math.prod(map(len, axes.values()))) > MAX_CELLS:
        raise InputError(f"the sweep has {count:,} cells, and the limit is {MAX_CELLS:,}")
    cells = []
    for *values, seed in itertools.product(*axes.values(), seeds):
        point, variant = dict(zip(axes, values, strict=True)), tables.copy()
        for key, value in (*point.items(), ("seed", seed)):
            variant.set(key, copy_tables(value))
        cells.append(Cell(point, variant.config()))
    if settings.train_at and any(cell.config.training.mode == "scratch" for cell in cells):
        raise InputError('sweep.train_at does not apply to training.mode "scratch", where attacks join the training')
    return settings, cells


def _axes(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    """A dotted key means the same with or without quotes."""
    for name, values in table.items():
        if isinstance(values, dict):
            yield from _axes(values, f"{prefix}{name}.")
        elif not isinstance(values, list | tuple) or not values:
            raise InputError(f"sweep.grid.{prefix}{name} must be a list of the values to try, not {values!r}")
        elif any(value in values[:index] for index, value in enumerate(values[:MAX_CELLS])):
            raise InputError(f"sweep.grid.{prefix}{name} lists a value twice")
        else:
            yield prefix + name, list(values)

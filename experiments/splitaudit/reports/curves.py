"""Training curves, from the metrics of run folders."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from splitaudit.reports.page import Chart, Lines
from splitaudit_core.runtime.metrics import MetricsLogger
from splitaudit_core.runtime.seeds import without_sweep_suffix

MAX_LINES = 20  # More cannot be told apart.


def training_curves(runs: Mapping[str, Path]) -> list[Chart]:
    """`runs` has a label for each folder. Only the first that fit are drawn."""
    victims: dict[str, dict[float, float]] = defaultdict(dict)
    surrogates: dict[str, dict[float, float]] = defaultdict(dict)
    for label, folder in runs.items():
        for line in MetricsLogger(folder).recorded():
            if "loss" in line and "session" in line:
                victims[_named(label, line["session"])][float(line["epoch"])] = float(line["loss"])
            elif "loss" in line and "inversion" not in line:
                name = _named(label, str(line["party"]).removeprefix("attacker-"))
                surrogates[name][float(line["step"])] = float(line["loss"])
    return [
        Chart("victim-training", "Victims", "epoch", "training loss", _lines(victims.items())),
        Chart("surrogate-training", "Surrogates", "step", "each attack's own loss", _lines(surrogates.items())),
    ]


def attack_curves(curves: Iterable[tuple[str, Mapping[str, Mapping[int, float]]]]) -> list[Chart]:
    """What attacks measured by epoch, from each one's label and curves."""
    by_name = defaultdict(list)
    for label, named in curves:
        for name, values in named.items():
            by_name[name].append((label, values))
    return [
        Chart(f"by-epoch-{number}", name.capitalize(), "epoch", name, _lines(lines))
        for number, (name, lines) in enumerate(by_name.items(), start=1)
    ]


def _named(label: str, name: object) -> str:
    return ", ".join(filter(None, [label, without_sweep_suffix(str(name))]))


def _lines(curves: Iterable[tuple[str, Mapping[Any, float]]]) -> Lines:
    return {
        label: [(x, y, 0) for x, y in sorted(values.items())] for label, values in list(curves)[:MAX_LINES] if values
    }

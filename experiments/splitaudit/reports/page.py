"""What a report says, apart from how it is shown."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import Any, Literal

from splitaudit.evaluation.caveats import Caveat, distinct
from splitaudit.sweeps.grid import CUT
from splitaudit.sweeps.summary import SHARES, Spread

PREDICTIONS_ON = "Predictions were switched on (server.predictions). Split learning does not give them out."
BALANCED = (
    "One class is much commoner than the others, so naming it alone scores well on plain figures. A balanced figure "
    "is the mean over the classes, and gives that no credit."
)
PAPER = "paper_"  # Before a figure's name, for its published value.

# Each figure's heading and format. A share is shown in per cent.
COLUMNS = {
    "victim_accuracy": ("Victim %", ".1f"),
    "accuracy": ("Accuracy %", ".1f"),
    "fidelity": ("Fidelity %", ".1f"),
    "victim_balanced_accuracy": ("Victim, balanced %", ".1f"),
    "balanced_accuracy": ("Balanced accuracy %", ".1f"),
    "balanced_fidelity": ("Balanced fidelity %", ".1f"),
    "fgsm": ("FGSM %", ".1f"),
    "pgd": ("PGD %", ".1f"),
    "accuracy_lost": ("Cost, points", ".1f"),
    "queries": ("Queries", ",.0f"),
    "seconds": ("Seconds", ",.1f"),
    "fit_seconds": ("Fitting", ",.1f"),
    "flagged_at": ("Flagged at", ",.0f"),
    "false_alarms": ("False alarms", ".3g"),
    "inversion_mse": ("Inversion MSE", ".4f"),
    "inversion_ssim": ("SSIM", ".3f"),
    "mse": ("MSE", ".4f"),
    "psnr": ("PSNR", ".1f"),
    "ssim": ("SSIM", ".3f"),
    "server_layers": ("N", "d"),
    "gain": ("Gain", ".2f"),
    "outsider": ("Outsider %", ".1f"),
    "floor": ("Floor %", ".1f"),
    "no_data": ("No data %", ".1f"),
    "other_images": ("Other data %", ".1f"),
    "training_images": ("Own data %", ".1f"),
    "step_bytes": ("Bytes a step", ",d"),
    "client_parameters": ("Client parameters", ",d"),
    "server_parameters": ("Server parameters", ",d"),
    "client_macs": ("Client MACs", ",d"),
    "server_macs": ("Server MACs", ",d"),
    "client_share": ("Client compute %", ".1f"),
}
PER_CENT = {
    *SHARES,
    "victim_balanced_accuracy",
    "outsider",
    "floor",
    "no_data",
    "other_images",
    "training_images",
    "client_share",
}

Lines = dict[str, list[tuple[Any, float, float]]]  # Each point's x, y and spread. Where x is text, they are bars.


@dataclass
class Sheet:
    title: str
    rows: Sequence[Mapping[str, Any]]
    file: str | None = None  # Its name as CSV.
    note: str = ""
    bounds: Sequence[Mapping[str, str]] = ()  # For each row, the sign before those figures that are only bounds.

    def texts(self) -> list[dict[str, str]]:
        return [
            {
                key: f"{signs.get(key, '') if row.get(key) is not None else ''}{cell_text(key, row.get(key))}"
                for key in keys
            }
            for row, signs, keys in zip(self.rows, self.bounds or repeat({}), repeat(self.columns), strict=False)
        ]

    @property
    def columns(self) -> list[str]:
        """Those that some row has a value for."""
        keys = dict.fromkeys(key for row in sorted(self.rows, key=len, reverse=True) for key in row)
        return [key for key in keys if any(row.get(key) not in (None, "") for row in self.rows)]


@dataclass
class Chart:
    file: str
    title: str
    x: str
    y: str
    lines: Lines
    x_limit: float | None = None
    y_limit: float | None = None
    labels: dict[tuple[float, float], str] = field(default_factory=dict)  # Written beside their points.
    bounds: Collection[tuple[float, float]] = ()  # Points that may understate a leak. They are drawn hollow.


@dataclass
class Bar:
    share: float
    limit: float
    past_limit: bool
    at_least: bool


@dataclass
class CutRow:
    name: str
    layer: str  # The server's first.
    verdict: str
    stolen: Bar | str  # The text says why there is no bar.
    seen: Bar | str


@dataclass
class Page:
    title: str
    verdict: list[str]
    tone: Literal["safe", "unsafe", "open"] = "open"
    summary: list[str] = field(default_factory=list)  # In plain words, before all else.
    cuts: dict[str, list[CutRow]] = field(default_factory=dict)  # By choice of defences.
    sheets: list[Sheet] = field(default_factory=list)
    terms: dict[str, str] = field(default_factory=dict)  # Those of the first sheet.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    pictures: dict[str, Path] = field(default_factory=dict)  # Reconstructions, by caption.
    curves: list[Chart] = field(default_factory=list)
    exports: list[Sheet] = field(default_factory=list)  # Only as CSV.
    config: dict[str, Any] = field(default_factory=dict)


def device_name(device: str) -> str:
    return "the CPU" if device == "cpu" else device


def notes_of(caveats: Iterable[Caveat]) -> list[str]:
    """Those that cast no doubt on a figure."""
    return [f"Note: {caveat.text}." for caveat in distinct(caveats) if not caveat.blocks]


def is_figure(key: str) -> bool:
    return key.removeprefix(PAPER) in COLUMNS


def heading(key: str) -> str:
    if key.startswith(PAPER):
        return "Paper"
    if key == CUT:
        return "N"
    return COLUMNS[key][0] if key in COLUMNS else key if "." in key else key.replace("_", " ").capitalize()


def scaled(key: str, value: float) -> float:
    return 100 * value if key.removeprefix(PAPER) in PER_CENT else value


def cell_text(key: str, value: object) -> str:
    if isinstance(value, Spread):
        return " ± ".join(cell_text(key, part) for part in (value.mean, value.std) if part is not None)
    if isinstance(value, int | float) and is_figure(key):
        return format(scaled(key, value), COLUMNS[key.removeprefix(PAPER)][1])
    return "" if value is None else str(value)

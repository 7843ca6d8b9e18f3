"""What the guard measures of one batch. Each signal is larger for an attack than for training."""

import math
from collections.abc import Iterator, Sequence
from statistics import median, quantiles

import torch
from pydantic import BaseModel
from torch import Tensor

from splitaudit_core.defences.base import Margins
from splitaudit_core.runtime.seeds import generator_for

SKETCH, MEMORY = 256, 4096  # Entries kept of each row, and rows kept of all clients together.
IDENTICAL = 0.01  # Rows nearer than this share of their length count as copies.
NINTH_DECILE = 1.28  # In standard deviations.


class Signals(BaseModel):
    rows: int
    errors: float  # The share of labels that the server disagrees with.
    skew: float  # The share of its commonest label.
    repeats: float  # The mean log of a row's length over its distance from the nearest other row.
    drift: float  # How far the channels' means are from other clients', in standard deviations.


class Profile(BaseModel):
    means: list[float]  # Of each channel.
    deviation: float  # Of a channel's mean, from row to row.

    @classmethod
    def of(cls, activations: Tensor) -> "Profile":
        channels = activations.float().flatten(2).mean(2) if activations.dim() > 2 else activations.float()
        return cls(means=channels.mean(0).tolist(), deviation=float(channels.var(0, correction=0).mean().sqrt()))

    def drift_from(self, others: Sequence["Profile"]) -> float:
        if not others:
            return 0.0
        centre = torch.tensor([each.means for each in others]).quantile(0.5, dim=0)
        distance = float((torch.tensor(self.means) - centre).square().mean().sqrt())
        return distance / max(1e-12, median(each.deviation for each in others))


class RecentRows:
    """Shared by all clients, since colluders can spread one activation's labels among themselves."""

    def __init__(self, shape: tuple[int, ...], seed: int) -> None:
        self._entries = torch.randperm(math.prod(shape), generator=generator_for(seed, "sketch"))[:SKETCH]
        self.forget()

    def forget(self) -> None:
        self._rows = torch.empty(0, len(self._entries))

    def add(self, activations: Tensor) -> float:
        """Remember a batch, and return its `repeats`."""
        rows = activations.flatten(1)[:, self._entries].float()
        self._rows = torch.cat([rows, self._rows[:MEMORY]])
        distances = torch.cdist(rows, self._rows)
        distances.diagonal().fill_(math.inf)
        length = rows.norm(dim=1).mean().clamp(min=1e-12)
        return float(-(distances.amin(1) / length).nan_to_num(1).clamp(IDENTICAL, 1).log().mean())


def objections(
    batch: Signals, usual: Sequence[Signals], classes: int, tolerance: float, least: Margins
) -> Iterator[tuple[str, str]]:
    """Each signal that is over its limit, with the reason in words. `tolerance` is in standard deviations."""
    if 2 * batch.rows < (fewest := min(each.rows for each in usual)):
        yield "rows", f"it sends {batch.rows} rows a step, and others at least {fewest}"
    centre, spread = _centre_and_spread([each.errors for each in usual])
    sampling = math.sqrt(max(centre * (1 - centre), 1 / batch.rows) / batch.rows)
    if batch.errors > centre + max(tolerance * max(spread, sampling), least.errors * (1 - 1 / classes - centre)):
        yield "errors", f"the model disagrees with {batch.errors:.0%} of its labels, and with {centre:.0%} of others'"
    centre, spread = _centre_and_spread([each.skew for each in usual])
    if batch.skew > centre + max(tolerance * spread, least.skew):
        yield "skew", f"{batch.skew:.0%} of its rows have one label, and {centre:.0%} is usual"
    # Where each client holds few classes, some clients' rows are more alike than others'.
    variety = 1 + 2 * max(0, centre - 1 / classes)
    centre, spread = _centre_and_spread([each.repeats for each in usual])
    if batch.repeats > centre + max(tolerance * spread, variety * least.repeats):
        yield (
            "repeats",
            f"its rows lie {math.exp(batch.repeats - centre):.1f} times nearer to recent rows than is usual",
        )
    centre, spread = _centre_and_spread([each.drift for each in usual])
    if batch.drift > centre + max(tolerance * spread, least.drift):
        yield (
            "drift",
            f"its activations are {batch.drift:.1f} deviations from other clients', and {centre:.1f} is usual",
        )


def _centre_and_spread(values: Sequence[float]) -> tuple[float, float]:
    centre = median(values)
    upper = quantiles(values, n=10, method="inclusive")[-1] if len(values) > 1 else centre
    return centre, (upper - centre) / NINTH_DECILE

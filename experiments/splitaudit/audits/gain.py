"""The share of the victim's lead over an outsider that an attacker takes."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import BaseModel
from torch import Tensor

from splitaudit_core.tasks.base import Task

CONFIDENCE = 1.96  # In standard errors.
# Counted as if seen, so that a few rows on which nothing varies do not pass for certainty.
UNSEEN_DIFFERENCES = 2
STRONGER_OUTSIDER = 3  # One that has not had its longest training may still cut its errors by this factor.

Measure = Literal["accuracy", "fidelity", "balanced accuracy", "balanced fidelity"]


class Gain(BaseModel):
    """(attacker - outsider) / (victim - outsider), held between 0 and 1."""

    measure: Measure
    attacker: float
    outsider: float
    victim: float
    value: float | None = None  # None: the victim's lead is within the noise of the test set.
    at_least: float | None = None  # Each with 97.5% confidence.
    at_most: float | None = None


def gains(task: Task, copy: Tensor, victim: Tensor, truth: Tensor, outsiders: Sequence[Tensor]) -> list[Gain]:
    """From the labels that each gives to the test set. On each measure, the best of the outsiders counts."""

    def gain(measure: Measure, reference: Tensor) -> Gain:
        weights = task.balancing_weights(reference) if measure.startswith("balanced") else torch.ones(1).double()
        own, best, *others = (task.agreement(each, reference) * weights for each in (copy, victim, *outsiders))
        return _gain(measure, own, best, max(others, key=Tensor.sum), float(weights.max()))

    plain = [gain("accuracy", truth), gain("fidelity", victim)]
    if not task.is_lopsided(truth):
        return plain
    # On plain figures even a good model of a rare class has little lead, which is then no reason for doubt.
    balanced = [gain("balanced accuracy", truth), gain("balanced fidelity", victim)]
    return [*(each for each in plain if each.value is not None), *balanced]


def _gain(measure: Measure, copy: Tensor, victim: Tensor, outsider: Tensor, heaviest: float) -> Gain:
    """Each tensor says which rows a model gets right, by their weights. They are the same rows, so they are paired."""
    gain = Gain(measure=measure, attacker=_mean(copy), outsider=_mean(outsider), victim=_mean(victim))
    if (lead := gain.victim - gain.outsider) > _margin(victim - outsider, heaviest):
        share = (gain.attacker - gain.outsider) / lead
        margin = _margin(copy - outsider - share * (victim - outsider), heaviest) / lead
        gain.at_least, gain.value, gain.at_most = (min(1, max(0, share + side * margin)) for side in (-1, 0, 1))
    return gain


def lasting(gain: float, *, outsider_stopped: bool) -> float:
    """What would be left of a gain if an outsider that was stopped early had trained on."""
    return 1 - STRONGER_OUTSIDER * (1 - gain) if outsider_stopped else gain


def share_margin(share: float, rows: int) -> float:
    """How far a share of this many rows may lie from the true one."""
    return CONFIDENCE * math.sqrt(share * (1 - share) / rows)


def _margin(differences: Tensor, heaviest: float) -> float:
    variance = float(differences.var(correction=0)) + UNSEEN_DIFFERENCES * heaviest**2 / len(differences)
    return CONFIDENCE * math.sqrt(variance / len(differences))


def _mean(values: Tensor) -> float:
    return float(values.mean())

"""The share of the victim's lead over an outsider that an attacker takes."""

import math
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel
from torch import Tensor

CONFIDENCE = 1.96  # In standard errors.
# Counted as if seen, so that a few images on which nothing varies do not pass for certainty.
UNSEEN_DIFFERENCES = 2

Measure = Literal["accuracy", "fidelity"]


class Gain(BaseModel):
    """(attacker - outsider) / (victim - outsider), held between 0 and 1."""

    measure: Measure
    attacker: float
    outsider: float
    victim: float
    value: float | None = None  # None: the victim's lead is within the noise of the test set.
    at_most: float | None = None  # With 97.5% confidence.


def gains(copy: Tensor, victim: Tensor, truth: Tensor, outsiders: Sequence[Tensor]) -> list[Gain]:
    """From the classes that each names for the test images. On each measure, the best of the outsiders counts."""
    references: dict[Measure, Tensor] = {"accuracy": truth, "fidelity": victim}
    return [
        _gain(measure, copy == labels, victim == labels, max((each == labels for each in outsiders), key=Tensor.sum))
        for measure, labels in references.items()
    ]


def _gain(measure: Measure, copy: Tensor, victim: Tensor, outsider: Tensor) -> Gain:
    """Each tensor says which images a model gets right. They are the same images, so differences are paired."""
    copy, victim, outsider = (each.double() for each in (copy, victim, outsider))
    gain = Gain(measure=measure, attacker=_mean(copy), outsider=_mean(outsider), victim=_mean(victim))
    if (lead := gain.victim - gain.outsider) > _margin(victim - outsider):
        share = (gain.attacker - gain.outsider) / lead
        bound = share + _margin(copy - outsider - share * (victim - outsider)) / lead
        gain.value, gain.at_most = (min(1, max(0, each)) for each in (share, bound))
    return gain


def share_margin(share: float, images: int) -> float:
    """How far a share of this many images may lie from the true one."""
    return CONFIDENCE * math.sqrt(share * (1 - share) / images)


def _margin(differences: Tensor) -> float:
    variance = float(differences.var(correction=0)) + UNSEEN_DIFFERENCES / len(differences)
    return CONFIDENCE * math.sqrt(variance / len(differences))


def _mean(values: Tensor) -> float:
    return float(values.mean())

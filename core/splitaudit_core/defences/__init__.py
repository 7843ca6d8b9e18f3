"""The [[defence]] entries. Every party knows them all, the attacker too."""

from collections.abc import Iterable
from typing import Annotated, TypeVar

from pydantic import Field, SerializeAsAny

from splitaudit_core.defences.answers import GradientClipping, GradientNoise, GradientQuantisation, Guard, QueryBudget
from splitaudit_core.defences.base import Defence
from splitaudit_core.defences.penalties import L1, DistanceCorrelation
from splitaudit_core.defences.perturbations import Dropout, LaplaceNoise, TopK
from splitaudit_core.defences.ressfl import AdversarialNoise, Bottleneck, Ressfl
from splitaudit_core.extensions import or_own

DefenceT = TypeVar("DefenceT", bound=Defence)

BuiltIn = Annotated[
    L1
    | Ressfl
    | Bottleneck
    | LaplaceNoise
    | Dropout
    | TopK
    | AdversarialNoise
    | DistanceCorrelation
    | GradientNoise
    | GradientClipping
    | GradientQuantisation
    | QueryBudget
    | Guard,
    Field(discriminator="name"),
]
AnyDefence = Annotated[BuiltIn, or_own(Defence), SerializeAsAny()]


def find(kind: type[DefenceT], defences: Iterable[Defence]) -> DefenceT | None:
    return next((defence for defence in defences if isinstance(defence, kind)), None)


__all__ = ["AnyDefence", "Defence", "find"]

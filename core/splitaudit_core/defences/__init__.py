"""The [[defence]] entries. Every party knows them all, the attacker too.

A new one is a subclass of `Defence` in the module of its family, and an entry in `BuiltIn`.
"""

from typing import Annotated

from pydantic import Field, SerializeAsAny

from splitaudit_core.defences.answers import GradientClipping, GradientNoise, GradientQuantisation, QueryBudget
from splitaudit_core.defences.base import Defence
from splitaudit_core.defences.contrast import ContrastNormalisation
from splitaudit_core.defences.decoy import Decoy
from splitaudit_core.defences.guard import Guard
from splitaudit_core.defences.penalties import L1, DistanceCorrelation
from splitaudit_core.defences.perturbations import Dropout, LaplaceNoise, TopK
from splitaudit_core.defences.ressfl import AdversarialNoise, Bottleneck, Ressfl
from splitaudit_core.extensions import or_own

BuiltIn = Annotated[
    L1
    | Ressfl
    | Bottleneck
    | ContrastNormalisation
    | LaplaceNoise
    | Dropout
    | TopK
    | AdversarialNoise
    | DistanceCorrelation
    | GradientNoise
    | GradientClipping
    | GradientQuantisation
    | QueryBudget
    | Decoy
    | Guard,
    Field(discriminator="name"),
]
AnyDefence = Annotated[BuiltIn, or_own(Defence), SerializeAsAny()]


__all__ = ["AnyDefence", "Defence"]

"""The attacks. A new one is a module or a folder with one `Attack` subclass, and an entry in `BuiltIn`."""

from typing import Annotated

from pydantic import Field, SerializeAsAny

from splitaudit_attacker.attacks.adaptive.attack import Adaptive
from splitaudit_attacker.attacks.base import Attack, Findings
from splitaudit_attacker.attacks.craft import Craft
from splitaudit_attacker.attacks.drift import Drift
from splitaudit_attacker.attacks.emgan import Emgan
from splitaudit_attacker.attacks.gan import Gan
from splitaudit_attacker.attacks.gm import GradientMatching
from splitaudit_attacker.attacks.predictions import Copycat, DataFree, Distil, Knockoff
from splitaudit_attacker.attacks.probe.attack import Probe
from splitaudit_attacker.attacks.public import Public
from splitaudit_attacker.attacks.softtrain import SoftTrain
from splitaudit_attacker.attacks.train import Naive, Train
from splitaudit_core.extensions import or_own

BuiltIn = Annotated[
    Probe
    | Adaptive
    | Craft
    | Gan
    | GradientMatching
    | Train
    | SoftTrain
    | Naive
    | Public
    | Emgan
    | Drift
    | Copycat
    | Knockoff
    | Distil
    | DataFree,
    Field(discriminator="name"),
]
AnyAttack = Annotated[BuiltIn, or_own(Attack), SerializeAsAny()]

__all__ = ["AnyAttack", "Attack", "Findings"]

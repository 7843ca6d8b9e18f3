"""The attacks. A new one is a module with one `Attack` subclass, and an entry in `AnyAttack`."""

from typing import Annotated

from pydantic import Field

from splitaudit_attacker.attacks.base import Attack, Findings
from splitaudit_attacker.attacks.craft import Craft
from splitaudit_attacker.attacks.emgan import Emgan
from splitaudit_attacker.attacks.gan import Gan
from splitaudit_attacker.attacks.gm import GradientMatching
from splitaudit_attacker.attacks.predictions import Copycat, DataFree, Knockoff
from splitaudit_attacker.attacks.probe import Probe
from splitaudit_attacker.attacks.softtrain import SoftTrain
from splitaudit_attacker.attacks.train import Naive, Train

AnyAttack = Annotated[
    Probe | Craft | Gan | GradientMatching | Train | SoftTrain | Naive | Emgan | Copycat | Knockoff | DataFree,
    Field(discriminator="name"),
]

__all__ = ["AnyAttack", "Attack", "Findings"]

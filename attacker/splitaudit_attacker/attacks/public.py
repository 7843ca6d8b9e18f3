"""The floor for an attacker who has public weights and nothing else."""

from typing import ClassVar, Literal

from splitaudit_attacker.attacks.base import Attack
from splitaudit_attacker.workbench import Workbench


class Public(Attack):
    """Join the victim's client half to the public server half, and change neither.

    If fine-tuning kept the classes and barely moved the server half, this is already a copy, which any fit to spoiled
    answers or to a few images would only make worse.
    """

    sends_queries: ClassVar[bool] = False
    fits: ClassVar[bool] = False

    name: Literal["public"] = "public"

    def run(self, bench: Workbench) -> None:
        bench.oracle.finish()

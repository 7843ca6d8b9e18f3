"""What every defence has in common."""

from typing import Any, ClassVar

from torch import Tensor, nn

from splitaudit_core.settings import Settings


class Defence(Settings):
    """One [[defence]] entry. A subclass adds its settings and overrides one or more of the three hooks.

    No hook is told which client it is serving. Random draws come from torch's global generator, which is seeded for
    each step.
    """

    on_client: ClassVar[bool] = False  # It changes the client half, so the victim must be trained under it.
    on_server: ClassVar[bool] = False  # It changes what the server answers.

    name: str

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        cls.on_client |= cls.layers is not Defence.layers or cls.penalty is not Defence.penalty
        cls.on_server |= cls.answer is not Defence.answer

    @property
    def label(self) -> str:
        """Its name, less the file that a user's own defence comes from."""
        return self.name.rpartition(":")[2]

    def layers(self, shape: tuple[int, ...]) -> tuple[nn.Module, nn.Module | None] | None:
        """A layer to end the client half, and perhaps one to begin the server's. `shape` is that of one activation."""
        return None

    def penalty(self, client: nn.Module, pixels: Tensor, activations: Tensor) -> Tensor | None:
        """A term that each honest client adds to its loss. `pixels` are the batch's images, in [0, 1]."""
        return None

    def answer(self, gradient: Tensor) -> Tensor:
        """What the server sends in place of a step's gradient. Each row is the gradient of that row's own loss."""
        return gradient

"""What a defence builds for each side. Unlike the defence, which is only settings, a part may keep state."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from splitaudit_core.data.modality import Modality
from splitaudit_core.runtime.compute import Compute
from splitaudit_core.runtime.files import Weights
from splitaudit_core.tasks.base import Task


class Part:
    def state(self) -> Weights:
        """What a checkpoint must keep, at the end of an epoch."""
        return {}

    def load(self, state: Weights) -> None:
        pass


@dataclass(frozen=True)
class ClientSetup:
    half: nn.Module
    modality: Modality
    activation_shape: tuple[int, ...]
    compute: Compute
    learns: bool  # Else a penalty would have nothing to change.


class ClientPart(Part):
    """Each honest client has one of its own."""

    def warm_up(self, batch: Callable[[int], Tensor]) -> None:
        """Before the first step. `batch` makes the inputs for a step's number."""

    def protect(self, values: Tensor, activations: Tensor, step: int) -> tuple[Tensor, Tensor | None]:
        """The activations to send, and a term to add to the loss. For images, `values` are pixels in [0, 1]."""
        return activations, None


@dataclass(frozen=True)
class ServerSetup:
    classes: int
    task: Task
    activation_shape: tuple[int, ...]
    seed: int


@dataclass(frozen=True)
class SentBatch:
    """One step, after the server's forward pass and before it has learned anything."""

    client: str  # Only for telling clients apart. A detector that reads anything into it measures nothing.
    activations: Tensor
    labels: Tensor
    outputs: Tensor


class ServerPart(Part):
    """It serves all the clients of a session."""

    def answer(self, gradient: Tensor) -> Tensor:
        """As `Defence.answer`."""
        return gradient

    def objections(self, batch: SentBatch) -> dict[str, str] | None:
        """For a `Detector`: the reasons to suspect this batch, each under a short key. None leaves it unjudged."""
        return None

    def exclude(self, client: str) -> None:
        """This client has been flagged."""

    def end_round(self) -> None:
        """Every client has had one turn."""

    def end_epoch(self) -> None:
        pass


def states_of(parts: dict[str, ClientPart] | dict[str, ServerPart]) -> Weights:
    return {f"{label}/{name}": value for label, part in parts.items() for name, value in part.state().items()}


def load_states(parts: dict[str, ClientPart] | dict[str, ServerPart], state: Weights) -> None:
    for label, part in parts.items():
        prefix = f"{label}/"
        if own := {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}:
            part.load(own)

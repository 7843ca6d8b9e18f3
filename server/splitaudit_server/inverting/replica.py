"""What an inversion has to work with."""

from dataclasses import dataclass

from torch import nn

from splitaudit_core.engine import Engine
from splitaudit_core.journal import Journal
from splitaudit_core.models.architecture import Architecture


@dataclass(frozen=True)
class Replica:
    """The server's own copy of a client, in the mode in which the real ones sent their activations."""

    half: nn.Module
    architecture: Architecture
    activation_shape: tuple[int, ...]
    rows: int  # In a client's batch.
    engine: Engine
    journal: Journal

"""What an inversion has to work with."""

from dataclasses import dataclass

from torch import nn

from splitaudit_core.models.architecture import Architecture
from splitaudit_core.models.layers import BatchNorm
from splitaudit_core.runtime.compute import Compute
from splitaudit_core.runtime.metrics import MetricsLogger


@dataclass(frozen=True)
class Replica:
    """The server's own copy of a client, in the mode in which the real ones sent their activations."""

    half: nn.Module
    architecture: Architecture
    activation_shape: tuple[int, ...]
    rows: int  # In a client's batch.
    compute: Compute
    metrics: MetricsLogger

    @property
    def mixes_rows(self) -> bool:
        """Whether a row's activations may depend on the rest of its batch."""
        layers = self.half.modules()
        return self.half.training or any(
            isinstance(each, BatchNorm) and not each.track_running_stats for each in layers
        )

"""The [audit] table."""

from typing import Literal

from splitaudit_core.settings import Count, NonNegative, Positive, Settings, Share

# Each holds what those before it hold.
Holding = Literal["no-data", "other-images", "training-images"]


class AuditSettings(Settings):
    cuts: tuple[Count, ...] = ()
    queries: Count = 100_000
    auxiliary: str | None = None
    samples: Count | None = None
    memory_gb: Positive = 4.0
    attacker: Holding = "training-images"
    max_gain: Share = 0.5
    max_fidelity: Share | None = None
    # By default these two follow the mean image's figures, so that they hold at any brightness.
    min_inversion_mse: NonNegative | None = None
    max_inversion_ssim: Share | None = None
    max_accuracy_lost: Share = 0.02
    max_client_compute: Share = 1.0
    max_step_mb: Positive | None = None

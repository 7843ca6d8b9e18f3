"""The [audit] table."""

from typing import Literal, get_args

from splitaudit_core.settings import Count, NonNegative, Positive, Settings, Share, Switch

# Each holds what those before it hold.
AttackerData = Literal["no-data", "other-images", "training-images"]
HOLDINGS: tuple[AttackerData, ...] = get_args(AttackerData)

MSE_SHARE = 1 / 3  # Of the mean image's. On CIFAR that is about ResSFL's threshold, 0.02.
USUAL_SSIM = 0.6


class AuditSettings(Settings):
    cuts: tuple[Count, ...] = ()
    stop_early: Switch = True
    prescribe: Switch = True
    queries: Count = 100_000
    auxiliary: str | None = None
    samples: Count | None = None
    memory_gb: Positive = 4.0
    attacker: AttackerData = "training-images"
    max_gain: Share = 0.5
    max_fidelity: Share | None = None
    # By default these two follow the mean image's figures, so that they hold at any brightness.
    min_inversion_mse: NonNegative | None = None
    max_inversion_ssim: Share | None = None
    max_accuracy_lost: Share = 0.02
    max_client_compute: Share = 1.0
    max_step_mb: Positive | None = None

    def covers(self, holding: AttackerData) -> bool:
        """Whether the attacker that the limits apply to holds this much."""
        return HOLDINGS.index(holding) <= HOLDINGS.index(self.attacker)

    @property
    def limits_gain(self) -> bool:
        return self.max_gain < 1

    @property
    def limits_theft(self) -> bool:
        return self.limits_gain or self.max_fidelity not in (None, 1)

    @property
    def limits_inversion(self) -> bool:
        return (self.min_inversion_mse, self.max_inversion_ssim) != (0, 1)

    def least_mse(self, mean_image_mse: float) -> float:
        return MSE_SHARE * mean_image_mse if self.min_inversion_mse is None else self.min_inversion_mse

    def least_column_share(self, mean_row_mse: float) -> float:
        """Each column of a table must keep the same share of its guess's error as the whole row."""
        return self.least_mse(mean_row_mse) / mean_row_mse if mean_row_mse else 0

    def most_ssim(self, mean_image_ssim: float) -> float:
        usual = max(USUAL_SSIM, (1 + mean_image_ssim) / 2)
        return usual if self.max_inversion_ssim is None else self.max_inversion_ssim

"""The learning-rate schedules."""

from collections.abc import Sequence

from splitaudit_core.settings import ScheduleShape

WARM_UP = 0.2
TRAINING_MILESTONES = (0.3, 0.6, 0.8)  # Epochs 60, 120 and 160 of the paper's 200.


def rate_factor(
    shape: ScheduleShape, step: int, steps: int, milestones: Sequence[float] = TRAINING_MILESTONES, decay: float = 0.2
) -> float:
    """The share of the peak learning rate to use at `step` of `steps`."""
    progress = (step + 0.5) / steps
    match shape:
        case "one-cycle":
            return min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))
        case "steps":
            return decay ** sum(progress >= milestone for milestone in milestones)
        case "constant":
            return 1.0

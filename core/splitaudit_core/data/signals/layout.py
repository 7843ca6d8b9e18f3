"""A signal is shaped (time,), (channels, time) or (time, channels). Its longer axis is taken for time."""

from torch import Tensor


def has_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and shape[0] > shape[1]


def channels_first(signals: Tensor) -> Tensor:
    """As rows x channels x time."""
    if signals.dim() == 2:
        return signals[:, None]
    return signals.mT if has_channels_last(signals.shape[1:]) else signals


def in_layout(signals: Tensor, shape: tuple[int, ...]) -> Tensor:
    """From rows x channels x time, back to the layout of `shape`."""
    if len(shape) == 1:
        return signals[:, 0]
    return signals.mT.contiguous() if has_channels_last(shape) else signals

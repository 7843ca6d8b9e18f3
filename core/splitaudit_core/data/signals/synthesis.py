"""Random signals, for an attacker who holds none. All are shaped rows x channels x time."""

import torch
from torch import Tensor

STEEPEST = 2.5  # Amplitude falls with frequency to a power between 0, as in white noise, and this.
TONES, LOUDEST = 2, 10  # A tone may be lost in the noise, or drown it.


def random_signals(rows: int, channels: int, length: int, generator: torch.Generator) -> Tensor:
    """Coloured noise with a few tones, about an offset for each channel. They have about unit variance."""

    def uniform(*shape: int) -> Tensor:
        return torch.rand(rows, *shape, generator=generator)

    # Twice as long, so that a signal's end need not meet its start.
    frequencies = torch.arange(length + 1.0).clamp(min=1)
    amplitudes = frequencies ** (-STEEPEST * uniform(1, 1).sqrt())
    for _ in range(TONES):
        pitch, strength = length ** uniform(1, 1), LOUDEST * uniform(1, 1) ** 4
        amplitudes = amplitudes + strength * (-(frequencies - pitch).square() / 2).exp()
    noise = torch.randn(rows, channels, length + 1, generator=generator, dtype=torch.complex64)
    signals = torch.fft.irfft(noise * amplitudes, 2 * length)[..., :length]
    signals = signals - signals.mean(2, keepdim=True)
    signals = signals / signals.square().mean((1, 2), keepdim=True).sqrt().clamp(min=1e-12)
    offsets, share = torch.randn(rows, channels, 1, generator=generator), uniform(1, 1) ** 3
    return (1 - share).sqrt() * signals + share.sqrt() * offsets


def shifted(signals: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """Each earlier or later by up to this share of its length. Its first or last sample fills the gap."""
    rows, _, length = signals.shape
    shifts = torch.randint(-(most := int(share * length)), most + 1, (rows, 1, 1), generator=generator)
    times = (torch.arange(length) + shifts).clamp(0, length - 1).to(signals.device)
    return signals.gather(2, times.expand_as(signals))

"""What tables and signals share: numbers of any range, whose values are measured in standard deviations."""

from abc import abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from splitaudit_core.data.modality import OWN_STATISTICS, Modality, Statistics
from splitaudit_core.data.stored import Stored, batches_of

AS_THEY_ARE = "values as they are"
DIGITS = 6  # Of a statistic, so that the number of threads that summed it leaves no trace.


class Standardised(Modality):
    """`centre` and `spread` are the training set's own. A user's trained model may expect other `mean` and `std`."""

    centre: tuple[float, ...]
    spread: tuple[float, ...]

    @property
    def channels(self) -> int:
        return len(self.centre)

    @abstractmethod
    def _broadcast(self, statistic: Tensor, neutral: float) -> Tensor:
        """One number for each channel, laid out like an input, with `neutral` for any other entries."""

    def normalisations(self, train: Stored) -> dict[str, Statistics]:
        return {OWN_STATISTICS: (self.centre, self.spread), AS_THEY_ARE: ((0.0,), (1.0,))}

    def to_standard(self, inputs: Tensor) -> Tensor:
        scale, shift = self._scale_and_shift(inputs.device)
        return (inputs - shift) / scale

    def from_standard(self, standard: Tensor) -> Tensor:
        scale, shift = self._scale_and_shift(standard.device)
        return standard * scale + shift

    def to_values(self, inputs: Tensor) -> Tensor:
        return self.to_standard(inputs)

    def from_values(self, values: Tensor) -> Tensor:
        return self.from_standard(values)

    def sampled_values(self, data: Stored) -> Iterator[Tensor]:
        return (self.to_values(self.prepare(batch)) for batch in batches_of(data))

    def neutral_values(self) -> Tensor:
        return self.squashed(torch.zeros(1, *self.shape))

    def perturbed(self, inputs: Tensor, step: Tensor) -> Tensor:
        return inputs + step * self._scale_and_shift(inputs.device)[0]

    def similarity(self, rebuilt: Tensor, originals: Tensor) -> Tensor:
        """The share of the batch's variance that is explained."""
        variance = originals.var(0, correction=0).mean().clamp(min=1e-6)
        return 1 - (rebuilt - originals).square().flatten(1).mean(1) / variance

    def _scale_and_shift(self, device: torch.device) -> tuple[Tensor, Tensor]:
        centre, spread, mean, std = torch.tensor((self.centre, self.spread, self.mean, self.std), dtype=torch.float64)
        scale, shift = self._broadcast((spread / std).float(), 1), self._broadcast(((centre - mean) / std).float(), 0)
        return scale.to(device), shift.to(device)


def measured(samples: Tensor) -> dict[str, tuple[float, ...]]:
    """`centre`, `spread`, `mean` and `std` of samples x channels, in which NaN is a missing value."""
    sums = torch.zeros(2, samples.shape[1], dtype=torch.float64)
    for batch in batches_of(samples):
        sums += torch.stack([batch.double().nansum(0), (~batch.isnan()).sum(0)])
    total, count = sums[0], sums[1].clamp(min=1)
    squares = sum((batch.double() - total / count).square().nansum(0) for batch in batches_of(samples))
    spreads = [float(f"{each:.{DIGITS}g}") or 1.0 for each in (squares / count).sqrt().tolist()]
    # To float32's own precision, as a time stamp's mean may be many spreads from zero.
    centre, spread = tuple((total / count).float().tolist()), tuple(spreads)
    return {"centre": centre, "spread": spread, "mean": centre, "std": spread}

"""What an honest client sends at each step. The scorer works it out again, to compare it with reconstructions."""

from torch import Tensor

from splitaudit_core.data.stored import LabelledSet, shuffled_rows
from splitaudit_core.parties import ClientParty
from splitaudit_core.runtime.seeds import generator_for


class EpochBatches:
    def __init__(self, party: ClientParty, shard: LabelledSet, epoch: int | None) -> None:
        """`epoch` is None for the finished victim, which gets its rows as they are."""
        self._party, self._shard, self._epoch = party, shard, epoch
        size, steps = batch_rows(party.training.batch_size, len(shard)), party.steps_per_epoch
        generator = generator_for(party.seed, "finished" if epoch is None else epoch)
        self.rows = shuffled_rows(len(shard), steps * size, generator).view(steps, size).to(shard.labels.device)

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor]:
        """Model inputs and labels."""
        batch = self._shard[self.rows[step]]
        modality = self._party.architecture.modality
        if self._epoch is None:
            return modality.prepare(batch.data), batch.labels
        return modality.augmented(batch.data, generator_for(self._party.seed, self._epoch, step)), batch.labels


def batch_rows(batch_size: int, shard: int) -> int:
    """A shard under one batch is used whole, and a lone row twice, for BatchNorm."""
    return max(2, min(batch_size, shard))

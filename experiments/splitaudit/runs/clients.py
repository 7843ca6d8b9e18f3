"""The honest clients: their shards, and how much they send."""

from itertools import accumulate
from statistics import median

import torch

from splitaudit.config.schema import Config
from splitaudit_client.batches import batch_rows
from splitaudit_core.data.reading.dataset import Dataset
from splitaudit_core.data.shards import deal, mislabel
from splitaudit_core.data.stored import LabelledSet
from splitaudit_core.defences.base import screening_of
from splitaudit_core.errors import InputError
from splitaudit_core.parties import HonestTraffic
from splitaudit_core.runtime.seeds import generator_for

CALIBRATION_STEPS = 10


def steps_per_epoch(config: Config, dataset: Dataset) -> int:
    training = config.training
    return training.steps_per_epoch or max(1, len(dataset.train) // training.clients // training.batch_size)


class HonestClients:
    def __init__(self, config: Config, dataset: Dataset) -> None:
        self._config, self._dataset, training = config, dataset, config.training
        self.trains = bool(config.plan.stages)
        self.steps = steps_per_epoch(config, dataset)
        self.observed_steps = self._observed_steps()
        if (self.trains or self.observed_steps) and len(dataset.train) < training.clients:
            rows = f"{len(dataset.train)} training {dataset.modality.noun}"
            raise InputError(f"training.clients is {training.clients}, but there are only {rows}")
        labels = dataset.train.labels
        self._rows = deal(labels, training.clients, config.data.shards, generator_for(config.seed, "shards"))
        self._labels = mislabel(labels, config.data.label_noise, dataset.classes, generator_for(config.seed, "noise"))
        self.query_budget, self.taking_part = self._query_budget(), self._taking_part()

    def shard(self, client: int) -> LabelledSet:
        return LabelledSet(self._dataset.train.data[self._rows[client]], self._labels[self._rows[client]])

    @property
    def traffic(self) -> HonestTraffic:
        shards, size = [rows for rows in self._rows if len(rows)], self._config.training.batch_size
        generator = generator_for("traffic")
        batches = [self._labels[rows[torch.randperm(len(rows), generator=generator)[:size]]] for rows in shards]
        share = median(int(batch.bincount().max()) / len(batch) for batch in batches)
        return HonestTraffic(rows=batch_rows(size, max(map(len, shards))), label_share=share)

    def _taking_part(self) -> int:
        """How many of the first clients. An inversion needs only as many as send it enough rows."""
        config = self._config
        if not (self.trains or self.observed_steps):
            return 0
        if self.trains or screening_of(config.defence) or config.network.min_clients:
            return len(self._rows)
        sent = accumulate(batch_rows(config.training.batch_size, len(rows)) for rows in self._rows)
        return next((count for count, rows in enumerate(sent, 1) if rows >= self._inverted_rows), len(self._rows))

    @property
    def _inverted_rows(self) -> int:
        return max((each.images for each in self._config.inversion if each.epoch is None), default=0)

    def _observed_steps(self) -> int:
        config = self._config
        meets_frozen = config.training.mode == "frozen" or any(attack.needs_predictions for attack in config.attack)
        wanted = -(-self._inverted_rows // (config.training.clients * config.training.batch_size))
        return min(self.steps, max(wanted, CALIBRATION_STEPS if meets_frozen and screening_of(config.defence) else 0))

    def _query_budget(self) -> int | None:
        config = self._config
        honest = config.plan.honest_epochs * self.steps * config.training.batch_size
        return min(filter(None, (defence.query_limit(honest) for defence in config.defence)), default=None)

"""Data that configs name, read and hashed once however many configs name it."""

from collections.abc import Callable, Hashable
from functools import cache, lru_cache
from typing import Any

from splitaudit.config.identity import digest
from splitaudit.config.schema import Config
from splitaudit_core.data.modality import Statistics
from splitaudit_core.data.reading.dataset import Dataset, Reading
from splitaudit_core.data.sources import load_auxiliary, load_dataset
from splitaudit_core.data.stored import Stored

SOURCES_IN_MEMORY = 2


class Inputs:
    """Files may change between commands, so each command makes its own."""

    def __init__(self) -> None:
        self._dataset = dataset = lru_cache(SOURCES_IN_MEMORY)(load_dataset)

        @lru_cache(SOURCES_IN_MEMORY)
        def auxiliary(source: str, own: str, reading: Reading) -> Stored:
            return load_auxiliary(source, dataset(own, reading), own, reading)

        def dataset_digest(source: str, reading: Reading) -> str:
            sets = dataset(source, reading).train, dataset(source, reading).test
            return digest(part for each in sets for part in (each.data, each.labels))

        def normalisations(source: str, reading: Reading) -> dict[str, Statistics]:
            return dataset(source, reading).modality.normalisations(dataset(source, reading).train.data)

        self._auxiliary, self._dataset_digest = auxiliary, cache(dataset_digest)
        self._auxiliary_digest = cache(lambda *key: digest([auxiliary(*key)]))
        self._normalisations = cache(normalisations)
        self._findings: dict[Hashable, Any] = {}

    def remembered[Finding](self, key: Hashable, find: Callable[[], Finding]) -> Finding:
        """Something that is slow to find out about a model. `key` holds all that it depends on."""
        if key not in self._findings:
            self._findings[key] = find()
        return self._findings[key]

    def dataset(self, config: Config) -> Dataset:
        return self._dataset(config.data.source, config.reading)

    def dataset_digest(self, config: Config) -> str:
        return self._dataset_digest(config.data.source, config.reading)

    def normalisations(self, config: Config) -> dict[str, Statistics]:
        return self._normalisations(config.data.source, config.reading)

    def auxiliary(self, config: Config, source: str) -> Stored:
        """Unlabelled rows of the same kind as the config's own."""
        return self._auxiliary(source, config.data.source, config.reading)

    def auxiliary_digest(self, config: Config, source: str) -> str:
        return self._auxiliary_digest(source, config.data.source, config.reading)

"""Data that configs name, read and hashed once however many configs name it."""

from collections.abc import Callable, Hashable
from functools import cache, lru_cache
from typing import Any, TypeVar

from splitaudit.config.identity import digest
from splitaudit.config.schema import Config
from splitaudit_core.data.images.pixels import Pixels
from splitaudit_core.data.sources import Dataset, Reading, load_dataset, load_images

SOURCES_IN_MEMORY = 2

Finding = TypeVar("Finding")


class Inputs:
    """Files may change between commands, so each command makes its own."""

    def __init__(self) -> None:
        self._dataset = dataset = lru_cache(SOURCES_IN_MEMORY)(load_dataset)
        self._images = images = lru_cache(SOURCES_IN_MEMORY)(load_images)

        def dataset_digest(source: str, reading: Reading) -> str:
            sets = dataset(source, reading).train, dataset(source, reading).test
            return digest(part for each in sets for part in (each.pixels, each.labels))

        self._dataset_digest = cache(dataset_digest)
        self._images_digest = cache(lambda source, reading: digest([images(source, reading)]))
        self._statistics = cache(lambda source, reading: dataset(source, reading).channel_statistics())
        self._findings: dict[Hashable, Any] = {}

    def remembered(self, key: Hashable, find: Callable[[], Finding]) -> Finding:
        """Something that is slow to find out about a model. `key` holds all that it depends on."""
        if key not in self._findings:
            self._findings[key] = find()
        return self._findings[key]

    def dataset(self, config: Config) -> Dataset:
        return self._dataset(config.data.source, config.reading)

    def dataset_digest(self, config: Config) -> str:
        return self._dataset_digest(config.data.source, config.reading)

    def statistics(self, config: Config) -> tuple[list[float], list[float]]:
        return self._statistics(config.data.source, config.reading)

    def images(self, config: Config, source: str) -> Pixels:
        """Auxiliary images. A folder's are read at the victim's size."""
        return self._images(source, self._as_auxiliary(config))

    def images_digest(self, config: Config, source: str) -> str:
        return self._images_digest(source, self._as_auxiliary(config))

    def _as_auxiliary(self, config: Config) -> Reading:
        return Reading(self.dataset(config).shape[1:], stream=config.data.stream)

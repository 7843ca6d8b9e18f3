"""Data that configs name, read and hashed once however many configs name it."""

from functools import cache, lru_cache

from splitaudit.identity import digest
from splitaudit_core.data.sources import load_dataset, load_images

SOURCES_IN_MEMORY = 2


class Inputs:
    """Files may change between commands, so each command makes its own."""

    def __init__(self) -> None:
        self.dataset = dataset = lru_cache(SOURCES_IN_MEMORY)(load_dataset)
        self.images = images = lru_cache(SOURCES_IN_MEMORY)(load_images)

        def dataset_digest(source: str) -> str:
            sets = dataset(source).train, dataset(source).test
            return digest(part for each in sets for part in (each.pixels, each.labels))

        self.dataset_digest = cache(dataset_digest)
        self.images_digest = cache(lambda source: digest([images(source)]))
        self.statistics = cache(lambda source: dataset(source).channel_statistics())

"""A data set, and the steps that every kind's loader shares."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Literal

import numpy as np
import torch

from splitaudit_core.data.images.reading.folders import ClassOrder
from splitaudit_core.data.modality import Modality
from splitaudit_core.data.reading.labels import number_classes, to_label_column
from splitaudit_core.data.reading.npz import Array
from splitaudit_core.data.stored import LabelledSet, Stored
from splitaudit_core.errors import InputError
from splitaudit_core.runtime.seeds import generator_for

Kind = Literal["images", "table", "features", "signals"]
TEST_SHARE = 0.2  # Held out where a source has no test set.


@dataclass(frozen=True)
class Reading:
    """The keys of [data] that say how a source is to be read. None leaves a matter to the source."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    class_order: ClassOrder | None = None
    train_images: int | None = None
    test_images: int | None = None
    stream: bool | None = None
    kind: Kind | None = None
    label: str | int | None = None
    ignore: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()

    def refuse_all_but(self, kind: Kind, *own: str) -> None:
        general = ("kind", "class_order", "train_images", "test_images")
        for key in (each.name for each in fields(self) if each.name not in (*general, *own)):
            if getattr(self, key):
                raise InputError(f'data.{key} does not apply to data.source, which is read as data.kind = "{kind}"')


@dataclass(frozen=True)
class Dataset:
    train: LabelledSet
    test: LabelledSet
    classes: int
    renumbered: bool  # The source's labels were not numbers from 0.
    modality: Modality  # Before a config has set its normalisation.
    notes: tuple[str, ...] = ()  # What the loader decided for the user.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.modality.shape


def labelled_sets(
    source: str, data: Sequence[Stored], labels: Sequence[Array], reading: Reading
) -> tuple[LabelledSet, LabelledSet, int, bool]:
    """A Dataset's first fields, from a training part and perhaps a test part."""
    sizes = [len(part) for part in data]
    columns = [
        to_label_column(own, rows, f"{source}: y_{part}")
        for part, own, rows in zip(("train", "test"), labels, sizes, strict=False)
    ]
    if len(unseen := np.setdiff1d(columns[-1], columns[0])) and len(np.setdiff1d(columns[0], columns[-1])):
        raise InputError(f"{source}: y_train and y_test label their classes differently: only y_test has {unseen[0]}")
    numbers, renumbered = number_classes(np.concatenate(columns), source, keep=reading.class_order == "numbers")
    sets = [LabelledSet(part, own) for part, own in zip(data, numbers.split(sizes), strict=True)]
    train, test = sets if len(sets) == 2 else _hold_out(sets[0])
    train = _at_most(train, reading.train_images, "training images")
    return train, _at_most(test, reading.test_images, "test images"), int(numbers.max()) + 1, renumbered


def training_rows(data: Stored, *, has_labels: bool, has_test_part: bool) -> Stored:
    """Of an auxiliary source. It may be the victim's own, so its rows that would be held out are never among them."""
    if has_labels and not has_test_part and len(data) > 1:
        return _hold_out(LabelledSet(data, torch.zeros(len(data))))[0].data
    return data


def _at_most(rows: LabelledSet, count: int | None, purpose: str) -> LabelledSet:
    if count is None or count >= len(rows):
        return rows
    return rows[torch.randperm(len(rows), generator=generator_for(purpose))[:count]]


def _hold_out(rows: LabelledSet) -> tuple[LabelledSet, LabelledSet]:
    # The same rows under every seed, so that weights from one run are never scored on their training data in another.
    order = torch.randperm(len(rows), generator=generator_for("test set"))
    held = max(1, round(TEST_SHARE * len(rows)))
    return rows[order[held:]], rows[order[:held]]

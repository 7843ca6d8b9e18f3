"""A data set of signals, from the arrays of an .npz."""

from typing import Any

from torch import Tensor

from splitaudit_core.data.images.pixels import loaded
from splitaudit_core.data.reading.dataset import Dataset, Reading, labelled_sets, training_rows
from splitaudit_core.data.reading.npz import describe, parts_of, to_numbers
from splitaudit_core.data.signals.format import SignalFormat
from splitaudit_core.data.stored import Stored
from splitaudit_core.errors import InputError


def signal_dataset(source: str, arrays: dict[str, Any], reading: Reading) -> Dataset:
    reading.refuse_all_but("signals")
    sets = labelled_sets(source, _signals(source, arrays), list(parts_of(arrays, "y").values()), reading)
    train = loaded(sets[0].data)
    return Dataset(*sets, SignalFormat.of(train))


def auxiliary_signals(source: str, arrays: dict[str, Any], like: Dataset) -> Stored:
    if (signals := _signals(source, arrays)[0]).shape[1:] != like.shape:
        raise InputError(f"{source} has signals shaped {tuple(signals.shape[1:])}, and data.source {like.shape}")
    return training_rows(signals, has_labels="y_train" in arrays, has_test_part="y_test" in arrays)


def _signals(source: str, arrays: dict[str, Any]) -> list[Tensor]:
    if (train := arrays["x_train"]).ndim not in (2, 3):
        raise InputError(f"{source}: signals must be shaped rows x [channels x] time, and x_train is {describe(train)}")
    return to_numbers(source, arrays, may_lack=False)

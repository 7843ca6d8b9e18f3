"""From the name or path of a source to the loader of its kind."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from splitaudit_core.data.images.loading import auxiliary_images, image_dataset
from splitaudit_core.data.images.reading.folders import read_folder
from splitaudit_core.data.images.reading.named import NAMED
from splitaudit_core.data.reading.dataset import Dataset, Kind, Reading
from splitaudit_core.data.reading.npz import read_arrays
from splitaudit_core.data.signals.loading import auxiliary_signals, signal_dataset
from splitaudit_core.data.stored import Stored
from splitaudit_core.data.tables.loading import auxiliary_features, auxiliary_rows, feature_dataset, table_dataset
from splitaudit_core.data.tables.reading import is_table
from splitaudit_core.errors import InputError, memory_errors_as

AS_IT_IS = Reading()
LONG_AND_NARROW = 4  # A ratio of sides that is rare in images and usual in signals.
FROM_ARRAYS = {"images": image_dataset, "signals": signal_dataset, "features": feature_dataset}


@memory_errors_as(InputError, "the data set")
def load_dataset(source: str, reading: Reading = AS_IT_IS) -> Dataset:
    if _is_table(source, reading.kind):
        return table_dataset(source, reading)
    arrays = _arrays(source, reading, labelled=True)
    return FROM_ARRAYS[reading.kind or _kind_of(source, arrays["x_train"])](source, arrays, reading)


@memory_errors_as(InputError, "the auxiliary data set")
def load_auxiliary(source: str, victim: Dataset, victim_source: str, reading: Reading) -> Stored:
    """A source's training rows without labels, read as the same kind as the `victim`'s, which had this `reading`."""
    match kind := victim.modality.kind:
        case "table" if _is_table(source, "table"):
            return auxiliary_rows(source, victim_source, reading)
        case "signals" | "features" if not _is_table(source, kind):
            load = auxiliary_signals if kind == "signals" else auxiliary_features
            return load(source, _arrays(source, AS_IT_IS, labelled=False), victim)
    _, height, width = victim.shape
    return load_images(source, replace(AS_IT_IS, size=(height, width), stream=reading.stream))


@memory_errors_as(InputError, "the auxiliary data set")
def load_images(source: str, reading: Reading = AS_IT_IS) -> Stored:
    _is_table(source, "images")
    return auxiliary_images(source, _arrays(source, reading, labelled=False), reading)


def _is_table(source: str, kind: Kind | None) -> bool:
    """It refuses a source that cannot be of this kind."""
    path = Path(source)
    if source not in NAMED and not (source and path.exists()):
        raise InputError(f"{source} is not a file or a folder. Give the path of one, or one of: {', '.join(NAMED)}")
    table = source not in NAMED and is_table(path)
    possible = ("table",) if table else ("images",) if source in NAMED or path.is_dir() else tuple(FROM_ARRAYS)
    if kind and kind not in possible:
        held = "a table" if table else " or ".join(possible)
        raise InputError(
            f"{source} holds {held}, and the model or data.kind asks for {'a table' if kind == 'table' else kind}"
        )
    return table


def _arrays(source: str, reading: Reading, *, labelled: bool) -> dict[str, Any]:
    if source in NAMED:
        return NAMED[source]()
    if Path(source).is_dir():
        return read_folder(Path(source), reading.size, reading.class_order, labelled=labelled)
    return read_arrays(Path(source), labelled=labelled)


def _kind_of(source: str, data: Any) -> Kind:
    """Grey images and signals both have three axes, but only signals can be negative."""
    if len(data.shape) != 3:
        return "features" if len(data.shape) == 2 else "images"
    if data.dtype.kind in "if" and (data < 0).any():
        return "signals"
    if max(sides := data.shape[1:]) >= LONG_AND_NARROW * min(sides):
        raise InputError(f'{source} may hold signals or grey images of {sides}: set data.kind = "signals" or "images"')
    return "images"

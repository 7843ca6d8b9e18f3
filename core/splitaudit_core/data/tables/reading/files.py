"""Finding and opening a table's files."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from splitaudit_core.errors import InputError

DELIMITED_ENDINGS = {".csv", ".data", ".tab", ".tsv", ".txt"}
JSON_ENDINGS = {".jsonl", ".ndjson"}
PARQUET_ENDINGS = {".parquet", ".pq"}
# Tables all the same, so that the message about them is this reader's.
UNREADABLE_ENDINGS = {".arff", ".feather", ".json", ".numbers", ".ods", ".xls", ".xlsb", ".xlsm", ".xlsx"}
READABLE_ENDINGS = DELIMITED_ENDINGS | JSON_ENDINGS | PARQUET_ENDINGS
TRAINING_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")  # The first that is there is used.


def ending(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(path: Path) -> bool:
    """A file with a table's ending, or a folder with train.<such an ending> in it."""
    if not path.is_dir():
        return ending(path) in READABLE_ENDINGS | UNREADABLE_ENDINGS
    # Folders of images often have a train.txt or a train.csv that lists them.
    has_parts = any(each.is_dir() and each.name.lower() in TRAINING_NAMES for each in _entries(path))
    return not has_parts and any(_named(path, name) for name in TRAINING_NAMES)


def training_file(source: Path) -> Path:
    if not source.is_dir():
        return source
    if path := _first(source, TRAINING_NAMES):
        return path
    raise InputError(f"{source} has no train.csv, train.tsv, train.jsonl or train.parquet: give the table's own file")


def held_out_file(source: Path) -> Path | None:
    return _first(source, TEST_NAMES) if source.is_dir() else None


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f'{path} is not text in UTF-8: save it as UTF-8 (in Excel, as "CSV UTF-8")') from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _first(folder: Path, names: tuple[str, ...]) -> Path | None:
    for name in names:
        paths = _named(folder, name)
        paths = [path for path in paths if ending(path) in READABLE_ENDINGS] or paths
        if len(paths) > 1:
            raise InputError(f"{folder} has both {paths[0].name} and {paths[1].name}: move one of them away")
        if paths:
            return paths[0]
    return None


def _named(folder: Path, name: str) -> list[Path]:
    wanted = {name + each for each in READABLE_ENDINGS | UNREADABLE_ENDINGS}
    return [path for path in _entries(folder) if path.name.lower().removesuffix(".gz") in wanted and not path.is_dir()]


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None

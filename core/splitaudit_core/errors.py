"""The two kinds of failure that users see as a message instead of a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(Exception):
    """A bad config, file or argument. The command exits with status 2."""


class RunError(Exception):
    """A run that started and could not finish. The command exits with status 1."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file when a write fails, which the system's own error for a full disk does not."""
    try:
        yield
    except OSError as error:
        raise RunError(f"could not write {path}: {error.strerror}") from None


@contextmanager
def memory_errors_as(kind: type[InputError | RunError], what: str) -> Iterator[None]:
    """Turn a failed allocation into a message. On the CPU, torch reports one as a plain RuntimeError."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise kind(
            f"{what} needs more memory than this machine has left: use fewer or smaller images, "
            "a smaller training.batch_size or a smaller model"
        ) from None

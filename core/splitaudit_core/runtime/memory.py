"""Refusing what this machine cannot hold before it is allocated, and giving back what is no longer used."""

import ctypes
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from splitaudit_core.errors import InputError

CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def require_memory(needed: int, what: str, remedy: str) -> None:
    room, limit = min(_rooms())
    if needed > room:
        raise InputError(
            f"{what} would take about {needed / 1e9:,.2f} GB of memory, "
            f"and the limit is {max(room, 0) / 1e9:,.2f} GB ({limit}): {remedy}"
        )


def release_freed_memory() -> None:
    """glibc keeps what a process has freed, which after scoring can be gigabytes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _rooms() -> Iterator[tuple[int, str]]:
    """The bytes that each limit leaves this process."""
    yield psutil.virtual_memory().available, "what this machine has free"
    used = psutil.Process().memory_info()
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        yield address_space - used.vms, "what ulimit -v leaves"
    for path in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # There is no such file, or it says "max".
            yield int(path.read_bytes()) - used.rss, "what the container's limit leaves"

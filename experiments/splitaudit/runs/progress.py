"""Progress bars for parties at work, in this process or in others."""

import json
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from splitaudit_core.runtime.metrics import PROGRESS
from splitaudit_core.runtime.seeds import without_sweep_suffix

POLL_INTERVAL = 0.25
LINE_INTERVAL = 15.0  # Between lines of progress, where bars cannot be drawn.


@contextmanager
def showing_progress(folders: Iterable[Path], *, enabled: bool = True) -> Iterator[None]:
    """Follow the progress files of these parties on standard error until the block ends."""
    if not enabled:
        yield
        return
    watcher, stop = _Watcher(folders), threading.Event()
    thread = threading.Thread(target=watcher.watch, args=(stop.wait,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


class _Watcher:
    def __init__(self, folders: Iterable[Path]) -> None:
        self._seen = {folder: _read(folder) for folder in folders}  # An earlier run's progress is not news.
        self._bars: dict[Path, tuple[str, TaskID]] = {}
        self._console = Console(stderr=True)
        self._last_line = time.monotonic() - LINE_INTERVAL
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=self._console,
            transient=True,
            speed_estimate_period=300,
            refresh_per_second=4,
            disable=not (self._console.is_interactive or self._console.is_jupyter),
        )

    def watch(self, stopped: Callable[[float], bool]) -> None:
        with nullcontext() if self._progress.disable else self._progress:
            while not stopped(POLL_INTERVAL):
                for folder, earlier in self._seen.items():
                    if (latest := _read(folder)) != earlier and latest is not None:
                        self._seen[folder] = latest
                        self._update(folder, **json.loads(latest))

    def _update(self, folder: Path, task: str, done: int, total: int) -> None:
        title = without_sweep_suffix(f"{folder.name}: {task}")
        if folder in self._bars and self._bars[folder][0] != task:
            self._progress.remove_task(self._bars.pop(folder)[1])
        if folder not in self._bars:
            self._bars[folder] = task, self._progress.add_task(title, total=total, completed=done)
        bar = self._bars[folder][1]
        self._progress.update(bar, completed=done, visible=done < total)
        left = next(each for each in self._progress.tasks if each.id == bar).time_remaining
        if self._progress.disable and left and time.monotonic() - self._last_line >= LINE_INTERVAL:
            self._last_line = time.monotonic()
            self._console.out(
                f"{title}, {done / total:.0%}, {timedelta(seconds=left)} left",
                highlight=False,
            )


def _read(folder: Path) -> bytes | None:
    path = folder / PROGRESS
    return path.read_bytes() if path.exists() else None

"""A party's account of its work: metrics as JSON lines, and a progress file for whoever watches."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from splitaudit_core.errors import writing

METRICS = "metrics.jsonl"
PROGRESS = "progress.json"
PROGRESS_INTERVAL = 0.25


class MetricsLogger:
    def __init__(self, folder: Path, name: str = METRICS) -> None:
        self._folder, self._path = folder, folder / name
        self._last_progress = 0.0

    def record(self, **metrics: float | str) -> None:
        with writing(self._path), self._path.open("a", encoding="utf-8") as file:
            print(json.dumps(metrics), file=file)

    def recorded(self) -> Iterator[dict[str, float | str]]:
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with suppress(ValueError):  # A full disk cuts a line short.
                yield json.loads(line)

    def progress(self, task: str, done: int, total: int) -> None:
        now = time.monotonic()
        if 0 < done < total and now - self._last_progress < PROGRESS_INTERVAL:
            return
        self._last_progress = now
        partial = self._folder / f".{PROGRESS}.partial"
        with writing(path := self._folder / PROGRESS):
            partial.write_text(json.dumps({"task": task, "done": done, "total": total}), encoding="utf-8")
            partial.replace(path)

    def track(self, task: str, total: int, stride: int = 1) -> Iterator[int]:
        """`range(0, total, stride)`, reporting progress as it goes and recording how long it took."""
        started = time.monotonic()
        for done in range(0, total, stride):
            self.progress(task, done, total)
            yield done
        self.progress(task, total, total)
        self.record(task=task, seconds=time.monotonic() - started)

"""A party's account of its work: metrics as JSON lines, and a progress file for whoever watches."""

import json
import time
from collections.abc import Iterator
from pathlib import Path

METRICS = "metrics.jsonl"
PROGRESS = "progress.json"
PROGRESS_INTERVAL = 0.25


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._last_progress = 0.0

    def record(self, **metrics: float | str) -> None:
        with (self._folder / METRICS).open("a", encoding="utf-8") as file:
            print(json.dumps(metrics), file=file)

    def progress(self, task: str, done: int, total: int) -> None:
        now = time.monotonic()
        if 0 < done < total and now - self._last_progress < PROGRESS_INTERVAL:
            return
        self._last_progress = now
        partial = self._folder / f".{PROGRESS}.partial"
        partial.write_text(json.dumps({"task": task, "done": done, "total": total}), encoding="utf-8")
        partial.replace(self._folder / PROGRESS)

    def track(self, task: str, total: int, stride: int = 1) -> Iterator[int]:
        """`range(0, total, stride)`, reporting progress as it goes."""
        for done in range(0, total, stride):
            self.progress(task, done, total)
            yield done
        self.progress(task, total, total)

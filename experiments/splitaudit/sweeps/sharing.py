"""What the runs of one sweep have in common: their victim's predictions, and most of their bytes."""

import filecmp
import hashlib
import threading
from contextlib import suppress
from pathlib import Path

from splitaudit.runs.folder import RunFolder, RunPlan
from splitaudit.sweeps.planning import run_name
from splitaudit_core.runtime.files import write_bytes

LARGE_FILE = 1 << 20


class SharedWork:
    def __init__(self, out: Path) -> None:
        self._root, self._lock = out / "shared", threading.Lock()

    def lend(self, run: RunFolder, plan: RunPlan) -> None:
        """Before a run, give its scorer what earlier ones found for the same model."""
        self._copy(self._predictions(plan), run.known_predictions)

    def collect(self, run: RunFolder, plan: RunPlan) -> None:
        self._copy(run.known_predictions, self._predictions(plan))
        for path in run.root.rglob("*.safetensors"):
            if path.stat().st_size >= LARGE_FILE:
                self._store_once(path)

    def _predictions(self, plan: RunPlan) -> Path:
        """A model is the same at every cut, unless a defence changes what crosses it."""
        identity, model = plan.identity, plan.identity["model"]
        defended = any(defence.needs_training for defence in plan.config.defence)
        function = [model, identity["defence"]] if defended else model | {"server_layers": None}
        return self._root / "predictions" / run_name(identity if plan.trains else [identity["data"], function])

    def _copy(self, source: Path, target: Path) -> None:
        with self._lock:
            for path in source.glob("*.safetensors"):
                write_bytes(target / path.name, path.read_bytes())

    def _store_once(self, path: Path) -> None:
        """As hard links, which is safe because files are only ever replaced whole."""
        with path.open("rb") as file:
            first = self._root / "files" / hashlib.file_digest(file, "sha256").hexdigest()
        with suppress(OSError):  # Some file systems have no links.
            first.parent.mkdir(parents=True, exist_ok=True)
            # The contents are compared too, in case somebody has edited one of the earlier files in place.
            if not first.exists():
                first.hardlink_to(path)
            elif not first.samefile(path) and filecmp.cmp(first, path, shallow=False):
                (link := path.with_name(f".{path.name}.link")).hardlink_to(first)
                link.replace(path)

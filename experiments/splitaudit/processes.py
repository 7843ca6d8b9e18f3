"""Child processes that never outlive their parent."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType
from typing import Self

SUPERVISED = "SPLITAUDIT_SUPERVISED"
MAX_LAST_WORDS = 4096

# Parties take turns on shared cores, so an idle thread must sleep soon instead of spinning.
THREAD_ENVIRONMENT = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1", "GRPC_VERBOSITY": "NONE"}
# Without these, glibc maps and unmaps every large tensor and message, which costs more than sending it.
ALLOCATOR_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(256 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "MALLOC_TOP_PAD_": str(64 << 20),
    "MALLOC_ARENA_MAX": "2",  # Each of gRPC's threads would otherwise keep large blocks of its own.
}


class Child:
    def __init__(self, name: str, arguments: Sequence[object], log: Path) -> None:
        self.name, self._log = name, log
        log.parent.mkdir(exist_ok=True)
        # The child's standard input. Its closing says that the parent is gone, and an error comes back this way, as a
        # full disk would keep it out of the log.
        self._line, childs_end = socket.socketpair()
        with log.open("ab") as output, childs_end:
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "splitaudit", *map(str, arguments)],
                env={**THREAD_ENVIRONMENT, **ALLOCATOR_ENVIRONMENT, **os.environ, SUPERVISED: "1"},
                stdin=childs_end.fileno(),
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C reaches the parent alone, which then stops its children.
            )

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def failure(self) -> str:
        """Why it exited, in its own last words where it had any."""
        if (status := self._process.wait()) < 0:
            return f"{self.name} was killed by {signal.Signals(-status).name}"
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - MAX_LAST_WORDS))
            words = self._line.recv(MAX_LAST_WORDS, socket.MSG_PEEK) or log.read(MAX_LAST_WORDS)
        lines = words.decode(errors="replace").splitlines()
        return f"{self.name} failed: {lines[-1] if lines else f'exit status {status}'} (see {self._log})"

    def stop(self) -> None:
        self._process.kill()  # Every file that matters is written atomically, so there is nothing to tidy.
        self._process.wait()
        self._line.close()


class Children(list[Child]):
    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        for child in self:
            child.stop()


def exit_with_parent() -> None:
    """In a child, exit when the parent's end of standard input closes, even if the parent was killed outright."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def tell_parent(error: str) -> None:
    os.write(sys.stdin.fileno(), " ".join(error.splitlines()).encode(errors="replace")[:MAX_LAST_WORDS])

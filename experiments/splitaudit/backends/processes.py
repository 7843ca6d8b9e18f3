"""Child processes that never outlive their parent."""

import atexit
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from multiprocessing.connection import wait
from pathlib import Path
from types import TracebackType
from typing import Self

from splitaudit_core.errors import RunError

NUMBER = struct.Struct("i")  # The fork server tells of a child's process id, and later of its exit status.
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


class _ForkServer:
    def __init__(self) -> None:
        self.line, far_end = socket.socketpair()
        with far_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "splitaudit.backends.forkserver"],
                env=_environment(),
                stdin=far_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C reaches the parent alone, which then stops its children.
            )
        atexit.register(self.process.wait)
        atexit.register(self.process.kill)


_fork_server = cache(_ForkServer)


def warm_up() -> socket.socket:
    """Start this process's fork server, unless it is running. Called early, its imports overlap the caller's own."""
    if _fork_server().process.poll() is not None:
        _fork_server.cache_clear()
    return _fork_server().line


def _environment() -> dict[str, str]:
    return {**THREAD_ENVIRONMENT, **ALLOCATOR_ENVIRONMENT, **os.environ, SUPERVISED: "1"}


class Child:
    """One `splitaudit` command."""

    def __init__(self, name: str, arguments: Sequence[object], log: Path) -> None:
        self.name, self._log = name, log
        self._status: int | None = None
        log.parent.mkdir(exist_ok=True)
        # The child's standard input. Its closing says that the parent is gone, and an error comes back this way, as a
        # full disk would keep it out of the log.
        self._line, childs_end = socket.socketpair()
        self._news, forkservers_end = socket.socketpair()
        with log.open("ab") as output, childs_end, forkservers_end:
            self._log_start = output.tell()
            socket.send_fds(warm_up(), [b"."], [each.fileno() for each in (childs_end, output, forkservers_end)])
        self.pid = self._next_number()
        if self.pid < 0:
            raise RunError(f"could not start {name}: the process that forks the parties was killed")
        request = [list(map(str, arguments)), _environment(), str(Path.cwd())]
        with suppress(ConnectionError):  # Its status will say what became of it.
            self._line.sendall(json.dumps(request).encode() + b"\n")

    @property
    def status(self) -> int | None:
        if self._status is None and wait([self._news], 0):
            self._status = self._next_number()
        return self._status

    def failure(self) -> str:
        """Why it exited, in its own last words where it had any."""
        if (status := self.status or 0) < 0:
            return f"{self.name} was killed by {signal.Signals(-status).name}"
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - MAX_LAST_WORDS))
            words = self._line.recv(MAX_LAST_WORDS, socket.MSG_PEEK) or log.read(MAX_LAST_WORDS)
        lines = words.decode(errors="replace").strip().splitlines()
        return f"{self.name} failed: {lines[-1] if lines else f'exit status {status}'} (see {self._log})"

    def stop(self) -> None:
        if self.status is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)  # Every file that matters is written atomically.
            self._status = self._next_number()
        self._line.close()
        self._news.close()

    def _next_number(self) -> int:
        """A fork server that was killed tells no more, and its children end when their lines are closed."""
        message = self._news.recv(NUMBER.size)
        return NUMBER.unpack(message)[0] if message else -signal.SIGKILL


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

"""A process that imports the parties' code once and forks each of them, which saves every party seconds.

It holds no data, and starts no thread, gRPC channel or CUDA context, none of which would survive a fork.
multiprocessing's fork server would run the user's script again in each child.
"""

import gc
import importlib
import json
import os
import signal
import socket
import sys
from contextlib import suppress
from multiprocessing.connection import wait

from setproctitle import setproctitle

from splitaudit.backends.processes import NUMBER

PRELOADED = (
    "splitaudit.cli",
    "splitaudit.runs.progress",
    "splitaudit_attacker.malicious",
    "splitaudit_client.honest",
    "splitaudit_server.serve",
    "torch._dynamo",  # torch's optimisers import it.
)


def _fork_on_request() -> bool:
    """Returns True in each child, and False in the fork server once its parent has gone."""
    pipes: dict[int, int] = {}

    def report(pid: int, number: int) -> None:
        with suppress(BrokenPipeError):
            os.write(pipes[pid], NUMBER.pack(number))

    # The handler only wakes the loop. One that reaped could be interrupted by itself, and lose a status.
    alarm, bell = socket.socketpair()
    bell.setblocking(False)
    signal.set_wakeup_fd(bell.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    with alarm, bell, socket.socket(fileno=os.dup(0)) as parent:
        while True:
            if alarm in wait([alarm, parent]):
                alarm.recv(4096)
                while pipes and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    report(ended[0], os.waitstatus_to_exitcode(ended[1]))
                    os.close(pipes.pop(ended[0]))
                continue
            if not (descriptors := socket.recv_fds(parent, 1, 3)[1]):
                return False
            line, log, pipe = descriptors
            pipes[pid := os.fork()] = pipe
            if pid:
                report(pid, pid)
            else:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                signal.set_wakeup_fd(-1)
                for standard, descriptor in enumerate((line, log, log)):
                    os.dup2(descriptor, standard)
            for descriptor in (line, log, *(() if pid else pipes.values())):
                os.close(descriptor)
            if not pid:
                return True


def _become_party() -> None:
    arguments, environment, directory = json.loads(sys.stdin.readline())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    if sys.platform != "linux":  # macOS's own libraries are not safe to use after a fork.
        os.execv(sys.executable, [sys.executable, "-P", "-m", "splitaudit", *arguments])
    sys.argv = ["splitaudit", *arguments]
    setproctitle(" ".join(sys.argv))
    importlib.import_module("splitaudit.cli").main()


if __name__ == "__main__":
    setproctitle("splitaudit forkserver")  # While the environment still lies where it leaves room for a long title.
    gc.disable()
    for module in PRELOADED:
        with suppress(Exception):  # A child will meet the same error, and has a log for it.
            importlib.import_module(module)
    gc.freeze()
    gc.enable()
    if _fork_on_request():
        _become_party()

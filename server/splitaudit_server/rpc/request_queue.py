"""Calls arrive in any order and wait here.

The model's thread takes them in an order of its own, so arrival order never changes a result, and the clients need no
locks.
"""

import queue
import threading
import time
from collections.abc import Collection, Iterable

from grpc import StatusCode

from splitaudit_server.rpc.calls import Call, Refusal
from splitaudit_server.rpc.client_state import ClientState


class RequestQueue:
    def __init__(self, clients: Iterable[ClientState]) -> None:
        self.clients = {client.name: client for client in clients}
        self._inbox: queue.SimpleQueue[Call] = queue.SimpleQueue()
        self._closing = threading.Lock()
        self._closed: str | None = None

    def submit(self, call: Call) -> None:
        """The only method that other threads call."""
        with self._closing:
            if self._closed:
                call.end(Refusal(StatusCode.ABORTED, self._closed))
            else:
                self._inbox.put(call)

    def wait_for(self, clients: Collection[ClientState], timeout: float | None) -> ClientState | None:
        """The first of `clients` that has a request waiting or has left, or None after `timeout` seconds."""
        expiry = None if timeout is None else time.monotonic() + timeout
        self.deliver()  # Refusals are quick even while the awaited calls are always there already.
        while not (ready := next((client for client in clients if client.waiting or client.left), None)):
            try:
                if expiry is not None and time.monotonic() >= expiry:
                    return None
                self._deliver(self._inbox.get(timeout=None if expiry is None else max(0, expiry - time.monotonic())))
            except queue.Empty:
                return None
        return ready

    def deliver(self) -> None:
        """Hand the calls that have come so far to their clients."""
        for _ in range(self._inbox.qsize()):
            self._deliver(self._inbox.get())

    def close(self, reason: str) -> None:
        with self._closing:
            self._closed = reason
        self.deliver()
        for client in self.clients.values():
            client.hang_up(Refusal(StatusCode.ABORTED, reason))

    def _deliver(self, call: Call) -> None:
        self.clients[call.client].receive(call)

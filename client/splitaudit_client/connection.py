"""One client's connection. Calls start at once and are waited for later, so one thread can hold many connections."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Any, Self

import grpc
from google.protobuf.message import Message
from torch import Tensor

from splitaudit_core.errors import RunError
from splitaudit_core.runtime.files import Weights
from splitaudit_core.settings import NetworkSettings
from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_core.wire import splitaudit_pb2_grpc as stubs
from splitaudit_core.wire.channels import check_health, dial
from splitaudit_core.wire.codec import (
    cut_of,
    decode,
    decode_gradient,
    decode_weights,
    encode,
    encode_cut,
    encode_weights,
)
from splitaudit_core.wire.named_tensors import CutFormat

type Pending[T] = Callable[[], T]  # Call it to wait for the reply.

RETRY_PAUSE = 0.1
MAX_RETRIES = 1000
FAREWELL_TIMEOUT = 2.0
MAX_HEARTBEAT_INTERVAL = 5.0
TLS_MISMATCHES = {
    "CERTIFICATE_VERIFY_FAILED": "has another certificate: is this folder from the server's own run?",
    "WRONG_VERSION_NUMBER": "does not use TLS: if it was started with --insecure, pass that here too",
}


class Refused(RunError):
    def __init__(self, status: grpc.StatusCode, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Connection:
    """As a context manager, it gives up its place if the block fails, so that nobody waits for it."""

    def __init__(self, address: str, token: str, certificate: bytes | None, network: NetworkSettings) -> None:
        self._address, self._network, self._encrypted = address, network, certificate is not None
        self._metadata = (("authorization", f"Bearer {token}"),)
        self._channel = dial(address, certificate, network)
        self._stub = stubs.SplitLearningStub(self._channel)
        self._cut = CutFormat(())  # Until a session says otherwise, the activations cross alone.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        if error is not None:
            self.give_up()
        self._channel.close()

    def join(self, device: str = "") -> Pending[pb.Session | None]:
        """The next session, or None when the server has no more for this client."""

        def read(reply: pb.JoinReply) -> pb.Session | None:
            self._cut = cut_of(reply.session)
            return reply.session if reply.HasField("session") else None

        return self._start(self._stub.Join, pb.JoinRequest(device=device), read)

    def fetch(self, epoch: int) -> Pending[Weights]:
        request = pb.FetchRequest(epoch=epoch)
        return self._start(self._stub.Fetch, request, lambda reply: decode_weights(reply.client_weights))

    def step(self, epoch: int, step: int, activations: Tensor, labels: Tensor) -> Pending[Tensor]:
        request = pb.StepRequest(epoch=epoch, step=step)
        encode_cut(self._cut, activations, request)
        encode(labels, request.labels)
        device = activations.device
        return self._start(self._stub.Step, request, lambda reply: decode_gradient(self._cut, reply).to(device))

    def predict(self, step: int, activations: Tensor) -> Pending[Tensor]:
        """Log-probabilities, from a server that has predictions switched on."""
        request, device = pb.PredictRequest(step=step), activations.device
        encode_cut(self._cut, activations, request)
        method = stubs.PredictionStub(self._channel).Predict
        return self._start(method, request, lambda reply: decode(reply.log_probabilities, "predictions").to(device))

    def sync(self, epoch: int, weights: Mapping[str, Tensor]) -> Pending[None]:
        request = pb.SyncRequest(epoch=epoch)
        encode_weights(weights, request.client_weights)
        return self._start(self._stub.Sync, request, lambda reply: None)

    @contextmanager
    def heartbeat(self) -> Iterator[None]:
        """Keep this client's place for as long as the block runs, however long it makes no call."""
        stopped, interval = threading.Event(), min(MAX_HEARTBEAT_INTERVAL, self._network.deadline / 4)

        def beat() -> None:
            while not stopped.wait(interval):
                with suppress(grpc.RpcError):
                    self._stub.Heartbeat(pb.HeartbeatRequest(), metadata=self._metadata, timeout=interval)

        (thread := threading.Thread(target=beat, daemon=True)).start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    def complete(self) -> None:
        self._start(self._stub.Leave, pb.LeaveRequest(completed=True), lambda reply: None)()

    def give_up(self) -> None:
        with suppress(grpc.RpcError):
            self._stub.Leave(pb.LeaveRequest(completed=False), metadata=self._metadata, timeout=FAREWELL_TIMEOUT)

    def _start[T](self, method: Any, request: Message, read: Callable[[Any], T]) -> Pending[T]:
        first_attempt = method.future(request, metadata=self._metadata)

        def wait() -> T:
            attempt = first_attempt
            for _ in range(MAX_RETRIES):
                if attempt.code() != grpc.StatusCode.UNAVAILABLE:
                    break
                if (failure := self._await_server()) is not None:
                    raise self._explain(failure)
                attempt = method.future(request, metadata=self._metadata)
            if (error := attempt.exception()) is not None:
                raise self._explain(error)
            return read(attempt.result())

        return wait

    def _await_server(self) -> grpc.RpcError | None:
        """None once the server answers again, else why it does not."""
        expiry = time.monotonic() + self._network.deadline
        while True:
            time.sleep(RETRY_PAUSE)
            error = check_health(self._channel, max(RETRY_PAUSE, expiry - time.monotonic()))
            if error is None or time.monotonic() >= expiry or _tls_mismatch(error.details()):
                return error

    def _explain(self, error: grpc.RpcError) -> Refused:
        status, reason, address = error.code(), error.details(), self._address
        if status not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            if "larger than max" in reason:
                return Refused(status, f"a message is over the limit: raise network.max_message_mb ({reason})")
            return Refused(status, f"the server refused: {reason}")
        if mismatch := _tls_mismatch(reason):
            return Refused(status, f"the server at {address} {mismatch}")
        hint = "" if self._encrypted else ". With --insecure here, the server needs it too"
        return Refused(status, f"no server at {address} for {self._network.deadline:g} s (network.deadline){hint}")


def _tls_mismatch(reason: str) -> str | None:
    """Why waiting would not help."""
    return next((meaning for sign, meaning in TLS_MISMATCHES.items() if sign in reason), None)

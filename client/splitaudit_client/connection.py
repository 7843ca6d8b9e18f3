"""One client's line to the server. Calls start at once and are waited for later, so one thread can hold many lines."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import TracebackType
from typing import Any, Self, TypeVar

import grpc
from google.protobuf.message import Message
from torch import Tensor

from splitaudit_core.errors import RunError
from splitaudit_core.files import Weights
from splitaudit_core.settings import NetworkSettings
from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_core.wire import splitaudit_pb2_grpc as stubs
from splitaudit_core.wire.channels import channel_options, split_address
from splitaudit_core.wire.codec import decode, decode_weights, encode, encode_weights

T = TypeVar("T")
Pending = Callable[[], T]  # Call it to wait for the reply.

RETRY_PAUSE = 0.1
MAX_RETRIES = 1000
FAREWELL_TIMEOUT = 5.0


class Refused(RunError):
    def __init__(self, status: grpc.StatusCode, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Connection:
    """As a context manager, it gives up its seat if the block fails, so that nobody waits for it."""

    def __init__(self, address: str, token: str, network: NetworkSettings) -> None:
        split_address(address)
        self._address, self._network = address, network
        self._metadata = (("authorization", f"Bearer {token}"),)
        options = [*channel_options(network), ("grpc.use_local_subchannel_pool", 1)]  # A socket of its own.
        self._channel = grpc.insecure_channel(address, options)
        self._stub = stubs.SplitLearningStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        if error is not None:
            self.give_up()
        self._channel.close()

    def join(self) -> Pending[pb.Session | None]:
        """The next session, or None when the server has no more for this client."""
        return self._start(
            self._stub.Join, pb.JoinRequest(), lambda reply: reply.session if reply.HasField("session") else None
        )

    def step(self, epoch: int, step: int, activations: Tensor, labels: Tensor) -> Pending[Tensor]:
        request = pb.StepRequest(epoch=epoch, step=step)
        encode(activations, request.activations)
        encode(labels, request.labels)
        device = activations.device
        return self._start(self._stub.Step, request, lambda reply: decode(reply.gradient, "gradient").to(device))

    def sync(self, epoch: int, weights: Mapping[str, Tensor]) -> Pending[Weights]:
        request = pb.SyncRequest(epoch=epoch)
        encode_weights(weights, request.client_weights)
        return self._start(self._stub.Sync, request, lambda reply: decode_weights(reply.client_weights))

    def complete(self) -> None:
        self._start(self._stub.Leave, pb.LeaveRequest(completed=True), lambda reply: None)()

    def give_up(self) -> None:
        with suppress(grpc.RpcError):
            self._stub.Leave(pb.LeaveRequest(completed=False), metadata=self._metadata, timeout=FAREWELL_TIMEOUT)

    def _start(self, method: Any, request: Message, read: Callable[[Any], T]) -> Pending[T]:
        first_attempt = method.future(request, metadata=self._metadata)

        def wait() -> T:
            attempt = first_attempt
            for _ in range(MAX_RETRIES):
                if attempt.code() != grpc.StatusCode.UNAVAILABLE or not self._reconnect():
                    break
                attempt = method.future(request, metadata=self._metadata)
            if (error := attempt.exception()) is not None:
                raise self._explain(error)
            return read(attempt.result())

        return wait

    def _reconnect(self) -> bool:
        time.sleep(RETRY_PAUSE)
        ready = grpc.channel_ready_future(self._channel)
        try:
            ready.result(self._network.deadline)
        except grpc.FutureTimeoutError:
            return False
        finally:
            ready.cancel()
        return True

    def _explain(self, error: grpc.RpcError) -> Refused:
        status, reason = error.code(), error.details()
        if status == grpc.StatusCode.UNAVAILABLE:
            return Refused(status, f"no server at {self._address} for {self._network.deadline:g} s (network.deadline)")
        if "larger than max" in reason:
            return Refused(status, f"a message is over the limit: raise network.max_message_mb ({reason})")
        return Refused(status, f"the server refused: {reason}")

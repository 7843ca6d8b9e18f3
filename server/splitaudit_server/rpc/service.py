"""The gRPC face of the server: it authenticates, validates and waits. It never touches the model."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode
from grpc_health.v1 import health, health_pb2_grpc
from torch import Tensor

from splitaudit_core.errors import RunError
from splitaudit_core.parties import ServerParty
from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_core.wire.channels import channel_options, split_address
from splitaudit_core.wire.codec import MalformedTensor, encode_gradient
from splitaudit_core.wire.credentials import CERTIFICATE, PRIVATE_KEY, read_credential, token_digest
from splitaudit_server.rpc.calls import Call, Fetch, Heartbeat, Join, Leave, Refusal, Request
from splitaudit_server.rpc.validation import Validator

MAX_OPEN_CALLS = 8  # For one client. A client needs two, and a connection that died unnoticed may hold some.
MAX_DEVICE_NAME = 100
SPARE_THREADS = 8
HEALTH_THREADS = 2
STOP_GRACE = 5.0

Parser = Callable[[Any], Request]


class Service:
    def __init__(self, party: ServerParty, validator: Validator, submit: Callable[[Call], None]) -> None:
        self._clients, self._submit = party.token_digests, submit
        self._cut = validator.cut
        self._open_calls = {client: threading.Semaphore(MAX_OPEN_CALLS) for client in self._clients.values()}
        # Enough for every open call, so that no client keeps another waiting for a thread. They start when needed.
        self.threads = ThreadPoolExecutor(MAX_OPEN_CALLS * len(self._open_calls) + SPARE_THREADS)
        methods = {
            "Join": self._method(pb.JoinRequest, lambda message: Join(message.device[:MAX_DEVICE_NAME])),
            "Fetch": self._method(pb.FetchRequest, lambda message: Fetch(message.epoch)),
            "Step": self._method(pb.StepRequest, validator.step),
            "Sync": self._method(pb.SyncRequest, validator.sync),
            "Heartbeat": self._method(pb.HeartbeatRequest, lambda message: Heartbeat()),
            "Leave": self._method(pb.LeaveRequest, lambda message: Leave(message.completed)),
        }
        services = {"SplitLearning": methods}
        if party.server.predictions:
            services["Prediction"] = {"Predict": self._method(pb.PredictRequest, validator.predict)}
        self.handlers = [
            grpc.method_handlers_generic_handler(pb.DESCRIPTOR.services_by_name[name].full_name, each)
            for name, each in services.items()
        ]

    def _method(self, kind: type[Message], parse: Parser) -> grpc.RpcMethodHandler:
        """A unary method, served as a stream of bytes so that a stranger's message is never read."""

        def handle(messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
            try:
                with self._open_call(context) as client:
                    return self._await_reply(Call(client, _read(messages, kind, parse)), context)
            except Refusal as refusal:
                return context.abort(refusal.status, str(refusal))

        handle.experimental_thread_pool = self.threads  # type: ignore[attr-defined]
        return grpc.stream_unary_rpc_method_handler(handle)

    @contextmanager
    def _open_call(self, context: grpc.ServicerContext) -> Iterator[str]:
        token = dict(context.invocation_metadata()).get("authorization", "").removeprefix("Bearer ")
        if (client := self._clients.get(token_digest(token))) is None:
            raise Refusal(StatusCode.UNAUTHENTICATED, "unknown token: is this folder from the server's own run?")
        if not self._open_calls[client].acquire(blocking=False):
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, f"this client already has {MAX_OPEN_CALLS} calls open")
        try:
            yield client
        finally:
            self._open_calls[client].release()

    def _await_reply(self, call: Call, context: grpc.ServicerContext) -> bytes:
        if context.add_callback(call.ended.set):  # Frees this thread if the connection drops.
            self._submit(call)
            call.ended.wait()
        match call.outcome:
            case Tensor() as gradient:
                return encode_gradient(self._cut, gradient).SerializeToString()
            case Message() as message:
                return message.SerializeToString()
            case bytes() as serialised:
                return serialised
            case refusal:
                # A new one, since raising the stored one would tie this frame and its tensors into a cycle.
                raise Refusal(refusal.status, str(refusal)) if refusal else Refusal(StatusCode.CANCELLED, "hung up")


def _read(messages: Iterator[bytes], kind: type[Message], parse: Parser) -> Request:
    try:
        return parse(kind.FromString(next(messages)))
    except (DecodeError, StopIteration):
        raise Refusal(StatusCode.INVALID_ARGUMENT, f"the call does not hold a {kind.__name__}") from None
    except MalformedTensor as error:
        raise Refusal(StatusCode.INVALID_ARGUMENT, str(error)) from None


@contextmanager
def listening(service: Service, folder: Path, party: ServerParty, address: str, *, insecure: bool) -> Iterator[str]:
    """Serve until the block ends. Yields the address, with the port that was chosen if it was 0."""
    host, _ = split_address(address)
    # Health checks need no token, so they get threads of their own.
    with ThreadPoolExecutor(HEALTH_THREADS) as health_threads, service.threads:
        server = grpc.server(health_threads, service.handlers, options=channel_options(party.network))
        health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
        try:
            port = server.add_insecure_port(address) if insecure else server.add_secure_port(address, _tls(folder))
        except RuntimeError:
            raise RunError(f"cannot listen on {address}: the port is in use, or the host is not this machine") from None
        server.start()
        try:
            yield f"{host}:{port}"
        finally:
            server.stop(STOP_GRACE).wait()


def _tls(folder: Path) -> grpc.ServerCredentials:
    return grpc.ssl_server_credentials([(read_credential(folder / PRIVATE_KEY), read_credential(folder / CERTIFICATE))])

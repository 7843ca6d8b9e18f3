"""The gRPC face of the server: it authenticates, validates and waits. It never touches the model."""

import ipaddress
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health, health_pb2_grpc
from torch import Tensor

from splitaudit_core.errors import InputError, RunError
from splitaudit_core.parties import ServerParty
from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_core.wire import splitaudit_pb2_grpc as stubs
from splitaudit_core.wire.channels import channel_options, split_address, token_digest
from splitaudit_core.wire.codec import MalformedTensor, encode
from splitaudit_server.calls import Call, Join, Leave, Refusal, Request
from splitaudit_server.validation import Validator

SPARE_THREADS = 8
STOP_GRACE = 5.0


class Service(stubs.SplitLearningServicer):
    def __init__(self, party: ServerParty, validator: Validator, submit: Callable[[Call], None]) -> None:
        self._seats = party.seat_by_token_digest
        self._validator = validator
        self._submit = submit

    def Join(self, request: pb.JoinRequest, context: grpc.ServicerContext) -> Message:
        return self._relay(context, Join)

    def Step(self, request: pb.StepRequest, context: grpc.ServicerContext) -> Message:
        return self._relay(context, lambda: self._validator.step(request))

    def Sync(self, request: pb.SyncRequest, context: grpc.ServicerContext) -> Message:
        return self._relay(context, lambda: self._validator.sync(request))

    def Leave(self, request: pb.LeaveRequest, context: grpc.ServicerContext) -> Message:
        return self._relay(context, lambda: Leave(request.completed))

    def _relay(self, context: grpc.ServicerContext, parse: Callable[[], Request]) -> Message:
        try:
            return self._await_reply(Call(self._authenticate(context), parse()), context)
        except MalformedTensor as error:
            return context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except Refusal as refusal:
            return context.abort(refusal.status, str(refusal))

    def _authenticate(self, context: grpc.ServicerContext) -> str:
        token = dict(context.invocation_metadata()).get("authorization", "").removeprefix("Bearer ")
        if (seat := self._seats.get(token_digest(token))) is None:
            raise Refusal(grpc.StatusCode.UNAUTHENTICATED, "unknown token: is this folder from the server's own run?")
        return seat

    def _await_reply(self, call: Call, context: grpc.ServicerContext) -> Message:
        if context.add_callback(call.ended.set):  # Frees this thread if the connection drops.
            self._submit(call)
            call.ended.wait()
        match call.outcome:
            case Tensor() as gradient:
                reply = pb.StepReply()
                encode(gradient, reply.gradient)
                return reply
            case Message() as message:
                return message
            case refusal:
                raise refusal or Refusal(grpc.StatusCode.CANCELLED, "the connection dropped")


@contextmanager
def listening(service: Service, party: ServerParty, address: str, *, insecure: bool) -> Iterator[str]:
    """Serve until the block ends. Yields the address, with the port that was chosen if it was 0."""
    host, _ = split_address(address)
    if not (insecure or _is_loopback(host)):
        raise InputError(
            f"{address} is open to other machines, and traffic is not encrypted: add --insecure to allow it"
        )
    # Every seat may hold a thread while it waits for its turn.
    threads = ThreadPoolExecutor(len(party.seat_by_token_digest) + SPARE_THREADS)
    server = grpc.server(threads, options=channel_options(party.network))
    stubs.add_SplitLearningServicer_to_server(service, server)
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise RunError(f"cannot listen on {address}: the port is in use, or the host is not this machine") from None
    server.start()
    try:
        yield f"{host}:{port}"
    finally:
        server.stop(STOP_GRACE).wait()
        threads.shutdown()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"

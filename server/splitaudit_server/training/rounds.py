"""What sessions with turns have in common: every client sends one batch a round, in a fixed order."""

from collections.abc import Callable

from grpc import StatusCode

from splitaudit_core.runtime.files import Weights
from splitaudit_core.runtime.seeds import generator_for
from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_server.rpc.calls import Refusal, Step, Sync
from splitaudit_server.rpc.client_state import ClientState
from splitaudit_server.training.participants import Participants
from splitaudit_server.training.step import StepHandler


def serve_round(
    participants: Participants,
    handler: StepHandler,
    place: tuple[int | str, ...],
    served: Callable[[ClientState, Step], None],
) -> None:
    """`place` seeds the round's randomness."""
    for position, client in enumerate(participants.clients):
        # An ejected client's steps are refused as they come, so nobody waits for them.
        for request in () if client.ejected else participants.attempts(client):
            if not isinstance(request, Step):
                break
            if handler.serve(client, request, generator_for(*place, position)):
                served(client, request)
                break
            if client.ejected:
                break
    handler.end_round()


def take_upload(participants: Participants, client: ClientState, epoch: int, accept: Callable[[Weights], None]) -> bool:
    """Wait for the client's sync, which `accept` may refuse. False if the client was dropped."""
    for request in participants.attempts(client):
        try:
            if not isinstance(request, Sync):  # It gave up its steps with a sync that was then refused.
                raise Refusal(StatusCode.FAILED_PRECONDITION, f"the sync of epoch {epoch} comes next")
            accept(request.weights)
        except Refusal as refusal:
            client.refuse(refusal)
            continue
        client.answer(pb.SyncReply())
        return True
    return False

"""What sessions with turns have in common: every seat sends one batch a round, in a fixed order."""

from collections.abc import Callable

from grpc import StatusCode

from splitaudit_core.runtime.files import Weights
from splitaudit_core.runtime.seeds import seed_layers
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
    for position, seat in enumerate(participants.seats):
        # An ejected seat's steps are refused as they come, so nobody waits for them.
        for request in () if seat.ejected else participants.attempts(seat):
            if not isinstance(request, Step):
                break
            seed_layers(*place, position)
            if handler.serve(seat, request):
                served(seat, request)
                break
            if seat.ejected:
                break
    if handler.watch:
        handler.watch.end_round()


def take_upload(participants: Participants, seat: ClientState, epoch: int, accept: Callable[[Weights], None]) -> bool:
    """Wait for the seat's sync, which `accept` may refuse. False if the seat was dropped."""
    for request in participants.attempts(seat):
        try:
            if not isinstance(request, Sync):  # It gave up its steps with a sync that was then refused.
                raise Refusal(StatusCode.FAILED_PRECONDITION, f"the sync of epoch {epoch} comes next")
            accept(request.weights)
        except Refusal as refusal:
            seat.refuse(refusal)
            continue
        seat.answer(pb.SyncReply())
        return True
    return False

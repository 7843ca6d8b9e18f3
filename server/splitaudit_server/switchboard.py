"""Who may say what, and when.

Calls arrive in any order and wait here. The model's thread takes them in an order of its own, so arrival order never
changes a result, and nothing needs a lock.
"""

import queue
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from grpc import StatusCode

from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_server.calls import Call, Join, Leave, Refusal, Reply, Request, Step, Sync


@dataclass
class Turn:
    """Where a seat stands in its session."""

    epoch: int
    steps_per_epoch: int | None  # None on a frozen server, which has no syncs.
    max_rows: int
    step: int = 0


@dataclass
class Seat:
    """One enrolled client."""

    name: str
    budget: int | None = None
    queries: int = 0
    turn: Turn | None = None  # None between sessions.
    waiting: Call | None = None
    answered: tuple[Request, Reply] | None = None
    left: Leave | None = None

    @property
    def request(self) -> Request | None:
        return self.waiting.request if self.waiting else None

    def answer(self, reply: Reply) -> None:
        """Accept the waiting request, and keep the reply in case it is lost on the way."""
        assert self.waiting is not None
        call, self.waiting = self.waiting, None
        self.answered = call.request, reply
        if self.turn and isinstance(call.request, Step):
            self.queries += len(call.request.labels)
            self.turn.step += 1
        elif self.turn and isinstance(call.request, Sync):
            self.turn.epoch, self.turn.step = self.turn.epoch + 1, 0
        call.end(reply)

    def refuse(self, refusal: Refusal) -> None:
        if self.waiting:
            self.waiting.end(refusal)
            self.waiting = None

    def receive(self, call: Call) -> None:
        if isinstance(call.request, Leave):
            self.leave(call.request)
            call.end(pb.LeaveReply())
        elif self.answered and self.answered[0] == call.request:
            call.end(self.answered[1])
        elif refusal := self._objection(call.request):
            call.end(refusal)
        else:
            self.refuse(Refusal(StatusCode.ABORTED, "a later call from the same client replaced this one"))
            self.waiting = call

    def leave(self, how: Leave) -> None:
        self.left, self.answered = self.left or how, None
        self.refuse(_out_of_turn("this client has left the run"))

    def _objection(self, request: Request) -> Refusal | None:
        turn = self.turn
        if self.left:
            return _out_of_turn("this client has left the run, finished its part or missed network.deadline")
        if turn is None:
            return None if isinstance(request, Join) else _out_of_turn("this client is in no session: join first")
        match request:
            case Step():
                return self._step_objection(request, turn)
            case Sync() if turn.steps_per_epoch is None:
                return _out_of_turn("a frozen server takes no syncs")
            case Sync(epoch):
                return None if epoch == turn.epoch else _out_of_turn(f"the sync of epoch {turn.epoch} comes next")
        return _out_of_turn("this client is already in a session: restart the server to let it start again")

    def _step_objection(self, request: Step, turn: Turn) -> Refusal | None:
        rows = len(request.labels)
        if turn.step == turn.steps_per_epoch:
            return _out_of_turn(f"the sync of epoch {turn.epoch} comes next")
        if (request.epoch, request.step) != (turn.epoch, turn.step):
            return _out_of_turn(f"step {turn.step} of epoch {turn.epoch} comes next")
        if rows > turn.max_rows:
            return Refusal(StatusCode.INVALID_ARGUMENT, f"{rows} rows came, and a step takes at most {turn.max_rows}")
        if self.budget is not None and rows > (left := self.budget - self.queries):
            return Refusal(StatusCode.RESOURCE_EXHAUSTED, f"{rows} queries came, and the budget has {left} left")
        return None


class Switchboard:
    def __init__(self, seats: Iterable[Seat]) -> None:
        self.seats = {seat.name: seat for seat in seats}
        self._inbox: queue.SimpleQueue[Call] = queue.SimpleQueue()

    def submit(self, call: Call) -> None:
        """The only method that other threads call."""
        self._inbox.put(call)

    def wait_for(self, seats: Collection[Seat], timeout: float | None) -> Seat | None:
        """The first of `seats` that has a request waiting or has left, or None after `timeout` seconds."""
        expiry = None if timeout is None else time.monotonic() + timeout
        # Refusals are quick even while the awaited calls are always there already.
        for _ in range(self._inbox.qsize()):
            self._deliver(self._inbox.get())
        while not (ready := next((seat for seat in seats if seat.waiting or seat.left), None)):
            try:
                if expiry is not None and time.monotonic() >= expiry:
                    return None
                self._deliver(self._inbox.get(timeout=None if expiry is None else max(0, expiry - time.monotonic())))
            except queue.Empty:
                return None
        return ready

    def close(self, reason: str) -> None:
        refusal = Refusal(StatusCode.ABORTED, reason)
        for _ in range(self._inbox.qsize()):
            self._deliver(self._inbox.get())
        for seat in self.seats.values():
            seat.refuse(refusal)

    def _deliver(self, call: Call) -> None:
        self.seats[call.seat].receive(call)


def _out_of_turn(reason: str) -> Refusal:
    return Refusal(StatusCode.FAILED_PRECONDITION, reason)

"""One enrolled client: where it stands, and which calls it may make from there."""

import time
from dataclasses import dataclass

from grpc import StatusCode

from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_server.rpc.calls import (
    Call,
    Fetch,
    Heartbeat,
    Join,
    Leave,
    Predict,
    Refusal,
    Reply,
    Request,
    Step,
    Sync,
)

GAVE_UP = Leave(completed=False)
COMPLETED = Leave(completed=True)


@dataclass
class Turn:
    """Where a client stands in its session."""

    max_rows: int
    schedule: pb.Schedule | None  # None on a frozen server, which has no syncs.
    epoch: int = 0
    step: int = 0


@dataclass(frozen=True)
class ClientWeights:
    epoch: int  # They stand at its start.
    reply: bytes


@dataclass
class QueryPool:
    """Queries left, to one client or to all the clients of an attack."""

    queries: int


@dataclass
class ClientState:
    name: str
    pool: QueryPool | None = None
    cap: int | None = None  # On its own queries in one session.
    may_rejoin: bool = False
    queries: int = 0  # In its latest session.
    ejected: bool = False
    turn: Turn | None = None  # None between sessions.
    waiting: Call | None = None
    left: Leave | None = None
    last_heard: float | None = None
    _answered: tuple[object, Reply] | None = None
    _weights: ClientWeights | None = None
    _fetching: Call | None = None

    @property
    def request(self) -> Request | None:
        return self.waiting.request if self.waiting else None

    @property
    def budget(self) -> int | None:
        """The rows that it may still send."""
        own = [] if self.cap is None else [self.cap - self.queries]
        return min([*own, *([self.pool.queries] if self.pool else [])], default=None)

    @property
    def in_touch(self) -> bool:
        """It has been served, and has neither left nor been dropped since."""
        return self._answered is not None and not self.left

    def answer(self, reply: Reply) -> None:
        """Accept the waiting request, and keep the reply in case it is lost on the way."""
        assert self.waiting is not None
        call, self.waiting = self.waiting, None
        self._answered, self.last_heard = (call.place, reply), time.monotonic()
        if self.turn and isinstance(call.request, Step | Predict):
            self.queries += len(call.request.activations)
            self.turn.step += 1
            if self.pool:
                self.pool.queries -= len(call.request.activations)
        elif self.turn and self.turn.schedule and isinstance(call.request, Sync):
            self.turn.epoch, self.turn.step = self.turn.epoch + 1, 0
            if self.turn.epoch == self.turn.schedule.epochs:
                self.turn = None
        call.end(reply)

    def refuse(self, refusal: Refusal) -> None:
        if self.waiting:
            self.waiting.end(refusal.with_traceback(None))  # Its frames would keep the refused tensors alive.
            self.waiting = None

    def offer(self, weights: ClientWeights) -> None:
        self._weights = weights
        self._end_fetch(weights.reply)

    def receive(self, call: Call) -> None:
        if self.in_touch:  # Before that only a Join counts, or heartbeats alone would hold a place for ever.
            self.last_heard = time.monotonic()
        match call.request:
            case Leave() as how:
                self.leave(how)
                call.end(pb.LeaveReply())
            case Heartbeat():
                call.end(pb.HeartbeatReply())
            case _ if self._answered and self._answered[0] == call.place:
                call.end(self._answered[1])
            case Join() if self.may_rejoin and self.left != COMPLETED:
                self.left = None
                self._queue(call)
            case _ if self.left:
                call.end(_out_of_turn("this client has left the run, finished its part or missed network.deadline"))
            case Fetch(epoch):
                self._fetch(call, epoch)
            case request if refusal := self._objection(request):
                call.end(refusal)
            case _:
                self._queue(call)

    def leave(self, how: Leave) -> None:
        self.left, self._answered, self._weights = self.left or how, None, None
        self.hang_up(_out_of_turn("this client has left the run"))

    def end_session(self) -> None:
        """Take it out of its session. A Join that is waiting goes on waiting."""
        self.turn = self._answered = self._weights = None
        self._end_fetch(_no_session())
        if not isinstance(self.request, Join):
            self.refuse(_no_session())

    def hang_up(self, refusal: Refusal) -> None:
        self.refuse(refusal)
        self._end_fetch(refusal)

    def _queue(self, call: Call) -> None:
        self.refuse(_replaced())
        self.waiting, self.last_heard = call, time.monotonic()

    def _fetch(self, call: Call, epoch: int) -> None:
        if self._weights is None:
            call.end(_no_session())
        elif epoch == self._weights.epoch:
            call.end(self._weights.reply)
        elif epoch == self._weights.epoch + 1 and (self.turn is None or self.turn.epoch == epoch):
            self._end_fetch(_replaced())
            self._fetching = call
        else:
            call.end(_out_of_turn(f"the weights on offer are those of epoch {self._weights.epoch}"))

    def _end_fetch(self, outcome: Reply | Refusal) -> None:
        if self._fetching:
            self._fetching.end(outcome)
            self._fetching = None

    def _objection(self, request: Request) -> Refusal | None:
        if (turn := self.turn) is None:
            return None if isinstance(request, Join) else _no_session()
        match request:
            case Predict() if turn.schedule is not None:
                return _out_of_turn("a server that is learning gives no predictions")
            case Step() | Predict():
                return self._step_objection(request, turn)
            case Sync() if turn.schedule is None:
                return _out_of_turn("a frozen server takes no syncs")
            case Sync(epoch):
                return None if epoch == turn.epoch else _out_of_turn(f"the sync of epoch {turn.epoch} comes next")
        return _out_of_turn("this client is already in a session: restart the server to let it start again")

    def _step_objection(self, request: Step | Predict, turn: Turn) -> Refusal | None:
        rows = len(request.activations)
        if self.ejected:
            return ejection()
        if turn.schedule and turn.step == turn.schedule.steps_per_epoch:
            return _out_of_turn(f"the sync of epoch {turn.epoch} comes next")
        if (request.epoch, request.step) != (turn.epoch, turn.step):
            return _out_of_turn(f"step {turn.step} of epoch {turn.epoch} comes next")
        if rows > turn.max_rows:
            return Refusal(StatusCode.INVALID_ARGUMENT, f"{rows} rows came, and a step takes at most {turn.max_rows}")
        return self.overdraft(rows)

    def overdraft(self, rows: int) -> Refusal | None:
        if (left := self.budget) is not None and rows > left:
            return Refusal(StatusCode.RESOURCE_EXHAUSTED, f"{rows} queries came, and the budget has {left} left")
        return None


def ejection() -> Refusal:
    return Refusal(StatusCode.PERMISSION_DENIED, "the guard has ejected this client")


def _out_of_turn(reason: str) -> Refusal:
    return Refusal(StatusCode.FAILED_PRECONDITION, reason)


def _no_session() -> Refusal:
    return _out_of_turn("this client is in no session: join first")


def _replaced() -> Refusal:
    return Refusal(StatusCode.ABORTED, "a later call from the same client replaced this one")

"""One session of split federated learning: the paper's Algorithm 1, from the server's side."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from splitaudit_core.checkpoints import Checkpoints
from splitaudit_core.errors import RunError
from splitaudit_core.files import Weights, snapshot
from splitaudit_core.optimise import rate_factor
from splitaudit_core.seeds import seed_layers
from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_core.wire.codec import encode_weights
from splitaudit_server.aggregation import average
from splitaudit_server.calls import Leave, Refusal, Request, Step, Sync
from splitaudit_server.layers import LearningLayers
from splitaudit_server.switchboard import Seat
from splitaudit_server.venue import Venue

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Course:
    """A full schedule of training, which an attack may branch from."""

    name: str
    initial_weights: Weights
    server_rate: float
    client_rate: float
    branch_epochs: tuple[int, ...]


class TrainingSession:
    """Trains from `first_epoch` of a course to its end. With attackers it is a branch, and saves no checkpoints."""

    def __init__(
        self, venue: Venue, course: Course, first_epoch: int, *, name: str, attackers: Sequence[Seat] = ()
    ) -> None:
        self._venue, self._course, self._first_epoch, self._name = venue, course, first_epoch, name
        self._settings, self._steps = venue.party.training, venue.party.steps_per_epoch
        self._attackers = attackers
        self._seats = [*(venue.board.seats[client] for client in venue.party.clients), *attackers]
        self._checkpoints = Checkpoints(venue.folder, course.name)
        self._model = venue.model(
            self._checkpoints.load(first_epoch, "model") if first_epoch else course.initial_weights
        )
        self._layers = LearningLayers(self._model.server, venue.engine, self._settings, under_attack=bool(attackers))
        if first_epoch:
            self._layers.optimiser.load(self._checkpoints.load(first_epoch, "velocity"))

    def run(self) -> Weights:
        """Returns the whole model: the clients' last average and the server's layers."""
        epochs = range(self._first_epoch, self._settings.epochs)
        if epochs:
            self._admit_all()
        for epoch in epochs:
            started, earlier_rows = time.monotonic(), self._rows_served()
            losses = [loss for step in range(self._steps) for loss in self._round(epoch, step)]
            self._synchronise(epoch)
            seconds, rows = time.monotonic() - started, self._rows_served() - earlier_rows
            loss = fmean(losses or [0.0])
            self._venue.journal.record(session=self._name, epoch=epoch + 1, loss=loss, images=rows, seconds=seconds)
            log.info("%s: epoch %d, loss %.4f, %.0f images/s", self._name, epoch + 1, loss, rows / seconds)
        self._venue.journal.progress(self._name, 1, 1)
        for seat in self._seats:
            seat.turn = None
        return snapshot(self._model.whole.state_dict())

    def _admit_all(self) -> None:
        schedule = pb.Schedule(
            first_epoch=self._first_epoch,
            epochs=self._settings.epochs,
            steps_per_epoch=self._steps,
            learning_rate=self._course.client_rate,
            continues=self._course.name if self._first_epoch else "",
            kept_epochs=() if self._attackers else self._course.branch_epochs,
            checkpointed=not self._attackers,
        )
        for index, seat in enumerate(self._seats):
            self._venue.journal.progress("waiting for clients", index, len(self._seats))
            if not seat.answered:  # Parties may start in any order, so the deadline runs from a client's first call.
                self._venue.board.wait_for([seat], None)
            if self._next_request(seat):
                self._venue.admit(seat, self._name, self._model, schedule, self._settings.batch_size)

    def _round(self, epoch: int, step: int) -> list[float]:
        """Serve one step of every client, in a fixed order."""
        done, total, skipped = epoch * self._steps + step, self._settings.epochs * self._steps, self._first_epoch
        self._venue.journal.progress(self._name, done - skipped * self._steps, total - skipped * self._steps)
        rate = self._course.server_rate * rate_factor(self._settings.schedule, done, total)
        losses = []
        for position, seat in enumerate(self._seats):
            while isinstance(request := self._next_request(seat), Step):
                seed_layers(self._venue.party.seed, epoch, step, position)
                try:
                    loss, gradient = self._layers.gradient(request)
                except Refusal as refusal:
                    seat.refuse(refusal)
                    continue
                seat.answer(gradient)
                losses.append(loss)
                break
            if self._settings.update == "sequential":
                self._layers.update(rate)
        self._layers.update(rate)
        return losses

    def _synchronise(self, epoch: int) -> None:
        uploads = [request.weights for seat in self._seats if isinstance(request := self._next_request(seat), Sync)]
        self._model.client.load_state_dict(mean := average(uploads))
        if not self._attackers:
            # Before any reply, so that no client is ever more than one checkpoint ahead.
            state = {"model": self._model.whole.state_dict(), "velocity": self._layers.optimiser.velocity}
            self._checkpoints.save(epoch + 1, state, keep=self._course.branch_epochs)
        reply = pb.SyncReply()
        encode_weights(mean, reply.client_weights)
        for seat in self._seats:
            if seat.waiting:
                seat.answer(reply)

    def _next_request(self, seat: Seat) -> Request | None:
        """The seat's waiting request. An attacker that is gone has none; an honest client that is gone ends the run."""
        deadline = self._venue.party.network.deadline
        on_time = self._venue.board.wait_for([seat], deadline)
        if on_time and not seat.left:
            return seat.request
        problem = "left the run" if on_time else f"was silent for {deadline:g} s (network.deadline)"
        if not any(seat is attacker for attacker in self._attackers):
            raise RunError(f"{seat.name} {problem}")
        if not on_time:
            log.warning("%s %s, and was dropped", seat.name, problem)
            seat.leave(Leave(completed=False))
        return None

    def _rows_served(self) -> int:
        return sum(seat.queries for seat in self._seats)

"""One session of split federated learning: the paper's Algorithm 1, from the server's side."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from splitaudit_core.checkpoints import Checkpoints
from splitaudit_core.files import Weights, snapshot
from splitaudit_core.optimise import rate_factor
from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_server.aggregation import Aggregator
from splitaudit_server.calls import Step
from splitaudit_server.desk import Desk
from splitaudit_server.inverting.capture import Capture
from splitaudit_server.layers import LearningLayers
from splitaudit_server.limits import UploadLimits, gradient_limit
from splitaudit_server.roster import Roster
from splitaudit_server.rounds import serve_round, take_upload
from splitaudit_server.seats import Seat, Turn
from splitaudit_server.venue import Venue, client_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Course:
    """A full schedule of training, which an attack may branch from."""

    name: str
    initial_weights: Weights
    server_rate: float
    client_rate: float
    branch_epochs: tuple[int, ...]
    captured: bool  # An inversion's epoch counts in this course.


class TrainingSession:
    """Trains from `first_epoch` of a course to its end. With attackers it is a branch, and saves no checkpoints."""

    def __init__(
        self, venue: Venue, course: Course, first_epoch: int, *, name: str, attackers: Sequence[Seat] = ()
    ) -> None:
        self._venue, self._course, self._first_epoch, self._name = venue, course, first_epoch, name
        self._settings, self._steps = venue.party.training, venue.party.steps_per_epoch
        self._branch, self._roster = bool(attackers), Roster(venue, attackers)
        self._checkpoints = Checkpoints(venue.folder, course.name)
        # Limits come from the course's first weights, so that neither a resume nor a patient attacker can move them.
        first = venue.model(course.initial_weights)
        self._upload_limits = UploadLimits(first.client, venue.party.architecture.images.shape, venue.engine.device)
        limit = gradient_limit(list(first.server.parameters()), course.server_rate)
        self._model = venue.model(
            self._checkpoints.load(first_epoch, "model") if first_epoch else course.initial_weights
        )
        self._layers = LearningLayers(
            self._model.server, venue.engine, self._settings, gradient_limit=limit, under_attack=self._branch
        )
        self._desk = Desk(venue, self._layers, name)
        if first_epoch:
            self._layers.optimiser.load(self._checkpoints.load(first_epoch, "velocity"))
            if self._desk.watch:
                self._desk.watch.load(self._checkpoints.load(first_epoch, "guard"))
        self._offer = client_weights(self._model, first_epoch)

    def run(self) -> Weights:
        """Returns the whole model: the clients' last average and the server's layers."""
        epochs = range(self._first_epoch, self._settings.epochs)
        if epochs:
            self._roster.assemble(self._admit)
        for epoch in epochs:
            self._roster.readmit(self._admit)
            started, self._rows, self._layers.losses = time.monotonic(), 0, []
            for step in range(self._steps):
                self._round(epoch, step)
            self._synchronise(epoch)
            seconds, rows, loss = time.monotonic() - started, self._rows, fmean(self._layers.losses or [0.0])
            self._venue.journal.record(session=self._name, epoch=epoch + 1, loss=loss, images=rows, seconds=seconds)
            log.info("%s: epoch %d, loss %.4f, %.0f images/s", self._name, epoch + 1, loss, rows / seconds)
        self._venue.journal.progress(self._name, 1, 1)
        return snapshot(self._model.whole.state_dict())

    def _admit(self, seat: Seat) -> None:
        epoch = self._offer.epoch
        missed = self._venue.records.absences().get(self._course.name, {}).get(epoch - 1, ())
        has_checkpoint = 0 < epoch == self._first_epoch and seat.name not in missed
        schedule = pb.Schedule(
            first_epoch=epoch,
            epochs=self._settings.epochs,
            steps_per_epoch=self._steps,
            learning_rate=self._course.client_rate,
            continues=self._course.name if has_checkpoint else "",
            kept_epochs=() if self._branch else self._course.branch_epochs,
            checkpointed=not self._branch,
        )
        self._venue.admit(seat, self._name, Turn(self._settings.batch_size, schedule, epoch), self._offer)
        seat.ejected = self._desk.ejects(seat)

    def _round(self, epoch: int, step: int) -> None:
        done, total, skipped = epoch * self._steps + step, self._settings.epochs * self._steps, self._first_epoch
        self._venue.journal.progress(self._name, done - skipped * self._steps, total - skipped * self._steps)
        rate = self._course.server_rate * rate_factor(self._settings.schedule, done, total)
        capturing = step == 0 and self._course.captured and not self._branch
        capture = Capture(self._venue.party, epoch, self._model.client.state_dict()) if capturing else None

        def served(seat: Seat, request: Step) -> None:
            self._rows += len(request.labels)
            if capture:
                capture.add(seat, request)
            if self._settings.update == "sequential":
                self._layers.update(rate)

        serve_round(self._roster, self._desk, (self._venue.party.seed, epoch, step), served)
        self._layers.update(rate)
        if capture:
            capture.save(self._venue.records)

    def _synchronise(self, epoch: int) -> None:
        aggregator, average = Aggregator(self._settings), self._model.client.state_dict()
        self._upload_limits.begin_epoch(average)

        def accept(seat: Seat, weights: Weights) -> None:
            if not self._desk.distrusts(seat):
                self._upload_limits.check(weights)
                aggregator.add(weights)

        synced = [seat for seat in self._roster.seats if take_upload(self._roster, seat, epoch, partial(accept, seat))]
        if not all(map(self._desk.distrusts, synced)):
            self._model.client.load_state_dict(aggregator.result())
        self._venue.records.record_absences(self._name, epoch, self._roster.absent)
        self._desk.record()
        if watch := self._desk.watch:
            watch.end_epoch()
        if not self._branch:
            # Before any client can start the next epoch, so that none is ever more than one checkpoint ahead.
            state = {"model": self._model.whole.state_dict(), "velocity": self._layers.optimiser.velocity}
            state |= {"guard": watch.state()} if watch else {}
            self._checkpoints.save(epoch + 1, state, keep=self._course.branch_epochs)
        self._offer = client_weights(self._model, epoch + 1)
        for seat in synced:
            seat.offer(self._offer)

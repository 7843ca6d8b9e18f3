"""One session of split federated learning: the paper's Algorithm 1, from the server's side."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from splitaudit_core.defences.base import answered_epochs
from splitaudit_core.optim.schedules import rate_factor
from splitaudit_core.runtime.checkpoints import Checkpoints
from splitaudit_core.runtime.files import Weights, snapshot
from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_server.context import ServerContext, client_weights
from splitaudit_server.inversion.capture import Capture
from splitaudit_server.rpc.calls import Step
from splitaudit_server.rpc.client_state import ClientState, Turn
from splitaudit_server.training.aggregation import Aggregator
from splitaudit_server.training.layers import LearningLayers
from splitaudit_server.training.limits import UploadLimits
from splitaudit_server.training.participants import Participants
from splitaudit_server.training.rounds import serve_round, take_upload
from splitaudit_server.training.step import StepHandler

log = logging.getLogger(__name__)

DEFENCES = "guard"  # Their section in the checkpoints of format 1.


@dataclass(frozen=True)
class TrainingStage:
    """A full schedule of training, which an attack may branch from."""

    name: str
    initial_weights: Weights
    server_rate: float
    client_rate: float
    branch_epochs: tuple[int, ...]
    captured: bool  # An inversion's epoch counts in this stage.


class TrainingSession:
    """Trains from `first_epoch` of a stage to its end. With attackers it is a branch, and saves no checkpoints."""

    def __init__(
        self,
        context: ServerContext,
        stage: TrainingStage,
        first_epoch: int,
        *,
        name: str,
        attackers: Sequence[ClientState] = (),
    ) -> None:
        self._context, self._stage, self._first_epoch, self._name = context, stage, first_epoch, name
        self._settings, self._steps = context.party.training, context.party.steps_per_epoch
        self._answered = answered_epochs(context.party.architecture.defences, self._settings.epochs)
        self._branch, self._participants = bool(attackers), Participants(context, attackers)
        self._checkpoints = Checkpoints(context.folder, stage.name)
        # Limits come from the stage's first weights, so that neither a resume nor a patient attacker can move them.
        first = context.model(stage.initial_weights)
        self._upload_limits = UploadLimits(first.client, context.party.architecture.modality, context.compute.device)
        self._model = context.model(
            self._checkpoints.load(first_epoch, "model") if first_epoch else stage.initial_weights
        )
        self._layers = LearningLayers(
            self._model,
            first,
            context.party.architecture.task,
            context.compute,
            self._settings,
            rate=stage.server_rate,
            under_attack=self._branch,
        )
        self._handler = StepHandler(context, self._layers, name)
        if first_epoch:
            self._layers.load_velocity(self._checkpoints.load(first_epoch, "velocity"))
            self._handler.load(self._checkpoints.load(first_epoch, DEFENCES))
        self._offer = client_weights(self._model, first_epoch)

    def run(self) -> Weights:
        """Returns the whole model: the clients' last average and the server's layers."""
        epochs = range(self._first_epoch, self._settings.epochs)
        if epochs:
            self._participants.assemble(self._admit)
        for epoch in epochs:
            self._participants.readmit(self._admit)
            self._layers.silent = epoch >= self._answered
            started, self._rows, self._layers.losses = time.monotonic(), 0, []
            for step in range(self._steps):
                self._round(epoch, step)
            self._synchronise(epoch)
            seconds, rows, loss = time.monotonic() - started, self._rows, fmean(self._layers.losses or [0.0])
            self._context.metrics.record(session=self._name, epoch=epoch + 1, loss=loss, images=rows, seconds=seconds)
            log.info("%s: epoch %d, loss %.4f, %.0f rows/s", self._name, epoch + 1, loss, rows / seconds)
        self._context.metrics.progress(self._name, 1, 1)
        return snapshot(self._model.whole.state_dict())

    def _admit(self, client: ClientState) -> None:
        epoch = self._offer.epoch
        missed = self._context.records.absences().get(self._stage.name, {}).get(epoch - 1, ())
        has_checkpoint = 0 < epoch == self._first_epoch and client.name not in missed
        schedule = pb.Schedule(
            first_epoch=epoch,
            epochs=self._settings.epochs,
            steps_per_epoch=self._steps,
            learning_rate=self._stage.client_rate,
            continues=self._stage.name if has_checkpoint else "",
            kept_epochs=() if self._branch else self._stage.branch_epochs,
            checkpointed=not self._branch,
        )
        self._context.admit(client, self._name, Turn(self._settings.batch_size, schedule, epoch), self._offer)
        client.ejected = self._handler.ejects(client)

    def _round(self, epoch: int, step: int) -> None:
        done, total, skipped = epoch * self._steps + step, self._settings.epochs * self._steps, self._first_epoch
        self._context.metrics.progress(self._name, done - skipped * self._steps, total - skipped * self._steps)
        # A decoy has a whole schedule of its own, so that its last weights are the best that any client met.
        ends = total, max(1, self._answered * self._steps)
        rates = [self._stage.server_rate * rate_factor(self._settings.schedule, done, end) for end in ends]
        capturing = step == 0 and self._stage.captured and not self._branch
        capture = Capture(self._context.party, epoch, self._model.client.state_dict()) if capturing else None

        def served(client: ClientState, request: Step) -> None:
            self._rows += len(request.labels)
            if capture:
                capture.add(client, request)
            if self._settings.update == "sequential":
                self._layers.update(*rates)

        serve_round(self._participants, self._handler, (self._context.party.seed, epoch, step), served)
        self._layers.update(*rates)
        if capture:
            capture.save(self._context.records)

    def _synchronise(self, epoch: int) -> None:
        aggregator, average = Aggregator(self._settings), self._model.client.state_dict()
        self._upload_limits.begin_epoch(average)

        def accept(client: ClientState, weights: Weights) -> None:
            if not self._handler.distrusts(client):
                self._upload_limits.check(weights)
                aggregator.add(weights)

        synced = [
            client
            for client in self._participants.clients
            if take_upload(self._participants, client, epoch, partial(accept, client))
        ]
        if not all(map(self._handler.distrusts, synced)):
            # With no gradient, weight decay would wear the parameters away. Their statistics must still be learned.
            fixed = dict(self._model.client.named_parameters(remove_duplicate=False)) if self._layers.silent else {}
            self._model.client.load_state_dict(aggregator.result() | fixed)
        self._context.records.record_absences(self._name, epoch, self._participants.absent)
        self._handler.record()
        self._handler.end_epoch()
        if not self._branch:
            # Before any client can start the next epoch, so that none is ever more than one checkpoint ahead.
            state = {"model": self._model.whole.state_dict(), "velocity": self._layers.velocity()}
            state[DEFENCES] = self._handler.state()
            self._checkpoints.save(epoch + 1, state, keep=self._stage.branch_epochs)
        self._offer = client_weights(self._model, epoch + 1)
        for client in synced:
            client.offer(self._offer)

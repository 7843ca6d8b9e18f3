"""Honest clients: the paper's Algorithm 1, from their side."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from grpc import StatusCode
from torch import Tensor

from splitaudit_client.connection import Connection, Pending, Refused
from splitaudit_core.checkpoints import Checkpoints
from splitaudit_core.data.images import ImageSet, augment, shuffled_rows
from splitaudit_core.engine import Engine, start_engine
from splitaudit_core.errors import RunError
from splitaudit_core.journal import Journal
from splitaudit_core.models.architecture import build_split
from splitaudit_core.optimise import MomentumSGD, rate_factor
from splitaudit_core.parties import TRAINING_DATA, ClientParty, occupy
from splitaudit_core.seeds import generator_for, seed_layers
from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_core.wire.credentials import trusted_certificate

log = logging.getLogger(__name__)

# Of the clients in one process, one computes while another is served. More would only hold more batches in memory.
WINDOW = 2


def run_clients(folders: Sequence[Path], address: str, *, insecure: bool = False, threads: int | None = None) -> None:
    """Train as the clients of these folders, each on its own connection, until the server has no more sessions."""
    # In the server's order, since only a few have a call open at a time.
    enrolled = sorted(((ClientParty.read(folder), folder) for folder in folders), key=lambda pair: pair[0].position)
    first = enrolled[0][0]
    if not first.trains:
        log.info("the victim is already trained and frozen, so honest clients have nothing to do")
        return
    processes = first.compute.client_processes(first.training.clients)
    with ExitStack() as stack:
        engine = stack.enter_context(start_engine(first.compute, processes=processes, threads=threads))
        clients = []
        for party, folder in enrolled:
            stack.enter_context(occupy(folder))
            certificate = trusted_certificate(folder, insecure=insecure)
            connection = stack.enter_context(Connection(address, party.token, certificate, party.network))
            clients.append(HonestClient(folder, party, connection, engine))
        while (schedule := _join(clients)) is not None:
            try:
                _train(clients, schedule, Journal(folders[0]))
            except Refused as refusal:
                # An honest client's shapes and labels are right, so only its values can be wrong.
                if refusal.status in (StatusCode.OUT_OF_RANGE, StatusCode.INVALID_ARGUMENT):
                    raise RunError(f"training diverged: lower the learning rate ({refusal})") from None
                if refusal.status != StatusCode.FAILED_PRECONDITION:
                    raise
                log.warning("joining again: the server has restarted, or went on without this client (%s)", refusal)


def _join(clients: Sequence["HonestClient"]) -> pb.Schedule | None:
    while True:
        replies = [reply() for reply in [client.connection.join() for client in clients]]
        if not (sessions := [session for session in replies if session is not None]):
            return None
        if len(sessions) == len(clients) and len({(each.name, each.schedule.first_epoch) for each in sessions}) == 1:
            break
        for client in clients:  # They rejoined on either side of an epoch's end, and can only move together.
            client.connection.give_up()
    for client, session in zip(clients, sessions, strict=True):
        client.begin(session)
    return sessions[0].schedule


def _train(clients: Sequence["HonestClient"], schedule: pb.Schedule, journal: Journal) -> None:
    window = min(WINDOW, len(clients))
    for epoch in range(schedule.first_epoch, schedule.epochs):
        journal.progress("epochs", epoch - schedule.first_epoch, schedule.epochs - schedule.first_epoch)
        _overlap((client.step(epoch, step) for step in range(schedule.steps_per_epoch) for client in clients), window)
        _overlap((client.upload(epoch) for client in clients), window)


def _overlap(calls: Iterator[Pending[None]], window: int) -> None:
    """Make the calls in order, with at most `window` of them open."""
    unanswered: deque[Pending[None]] = deque()
    for call in calls:
        unanswered.append(call)
        if len(unanswered) == window:
            unanswered.popleft()()
    while unanswered:
        unanswered.popleft()()


class HonestClient:
    def __init__(self, folder: Path, party: ClientParty, connection: Connection, engine: Engine) -> None:
        self.connection = connection
        self._model = engine.place(build_split(party.architecture, folder).client).train()
        self._folder, self._party, self._engine = folder, party, engine
        self._data = ImageSet.read(folder / TRAINING_DATA, engine.device)

    def begin(self, session: pb.Session) -> None:
        log.info("%s joined %s at epoch %d", self._party.name, session.name, session.schedule.first_epoch)
        self._schedule = session.schedule
        self._checkpoints = Checkpoints(self._folder, session.name)
        self._optimiser = MomentumSGD(self._model, self._party.training)
        if self._schedule.continues:
            earlier = Checkpoints(self._folder, self._schedule.continues)
            self._optimiser.load(earlier.load(self._schedule.first_epoch, "velocity"))

    def step(self, epoch: int, step: int) -> Pending[None]:
        """Send a batch. Waiting for the reply learns from it."""
        party, schedule = self._party, self._schedule
        if step == 0:
            self._model.load_state_dict(self.connection.fetch(epoch)())
            self._batches = epoch_batches(party, len(self._data), epoch, schedule.steps_per_epoch)
        batch = self._data[self._batches[step].to(self._engine.device)]
        inputs = augment(batch.pixels, party.architecture.images, generator_for(party.seed, epoch, step))
        seed_layers(party.seed, "layers", epoch, step)
        with self._engine.fast():
            activations = self._model(inputs)
        reply = self.connection.step(epoch, step, activations, batch.labels)
        done, total = epoch * schedule.steps_per_epoch + step, schedule.epochs * schedule.steps_per_epoch
        rate = schedule.learning_rate * rate_factor(party.training.schedule, done, total)
        return lambda: self._learn(activations, reply(), rate)

    def _learn(self, activations: Tensor, gradient: Tensor, rate: float) -> None:
        if parameters := self._optimiser.parameters:  # A user's model may have frozen all of its first layers.
            self._optimiser.step(torch.autograd.grad(activations, parameters, gradient, materialize_grads=True), rate)

    def upload(self, epoch: int) -> Pending[None]:
        if self._schedule.checkpointed:
            # The server saves the weights, which are the average. Until it has, a resume needs the epoch before.
            keep = (epoch, *self._schedule.kept_epochs)
            self._checkpoints.save(epoch + 1, {"velocity": self._optimiser.velocity}, keep=keep)
        return self.connection.sync(epoch, self._model.state_dict())


def epoch_batches(party: ClientParty, rows: int, epoch: int, steps: int) -> Tensor:
    """steps x batch row numbers. A shard under one batch is used whole, and a lone image twice, for BatchNorm."""
    batch = max(2, min(party.training.batch_size, rows))
    return shuffled_rows(rows, steps * batch, generator_for(party.seed, epoch)).view(steps, batch)

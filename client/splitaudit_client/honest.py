"""Honest clients: the paper's Algorithm 1, from their side."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from grpc import StatusCode

from splitaudit_client.connection import Connection, Pending, Refused
from splitaudit_core.checkpoints import Checkpoints
from splitaudit_core.data.images import ImageSet, augment, shuffled_rows
from splitaudit_core.engine import Engine, start_engine
from splitaudit_core.errors import RunError
from splitaudit_core.files import Weights
from splitaudit_core.journal import Journal
from splitaudit_core.models.architecture import build_split
from splitaudit_core.optimise import MomentumSGD, rate_factor
from splitaudit_core.parties import TRAINING_DATA, ClientParty, occupy
from splitaudit_core.seeds import generator_for, seed_layers
from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_core.wire.codec import decode_weights

log = logging.getLogger(__name__)


def run_clients(folders: Sequence[Path], address: str, *, threads: int | None = None) -> None:
    """Train as the clients of these folders, each on its own connection, until the server has no more sessions."""
    parties = [ClientParty.read(folder) for folder in folders]
    first = parties[0]
    if not first.trains:
        log.info("the victim is already trained and frozen, so honest clients have nothing to do")
        return
    processes = -(-first.training.clients // first.compute.clients_per_process)
    with ExitStack() as stack:
        engine = stack.enter_context(start_engine(first.compute, processes=processes, threads=threads))
        clients = []
        for folder, party in zip(folders, parties, strict=True):
            stack.enter_context(occupy(folder))
            connection = stack.enter_context(Connection(address, party.token, party.network))
            clients.append(HonestClient(folder, party, connection, engine))
        try:
            while (schedule := _join(clients)) is not None:
                _train(clients, schedule, Journal(folders[0]))
        except Refused as refusal:
            # An honest client's shapes and labels are right, so only its values can be wrong.
            if refusal.status in (StatusCode.OUT_OF_RANGE, StatusCode.INVALID_ARGUMENT):
                raise RunError(f"training diverged: lower the learning rate ({refusal})") from None
            raise


def _join(clients: Sequence["HonestClient"]) -> pb.Schedule | None:
    schedule = None
    for client, reply in [(client, client.connection.join()) for client in clients]:
        if (session := reply()) is not None:
            client.begin(session)
            schedule = session.schedule
    return schedule


def _train(clients: Sequence["HonestClient"], schedule: pb.Schedule, journal: Journal) -> None:
    for epoch in range(schedule.first_epoch, schedule.epochs):
        journal.progress("epochs", epoch - schedule.first_epoch, schedule.epochs - schedule.first_epoch)
        for client in clients:
            client.send(epoch, 0)
        for step in range(schedule.steps_per_epoch):
            # Each client sends its next batch at once, so that the server is never short of work.
            for client in clients:
                client.learn(epoch, step)
                if step + 1 < schedule.steps_per_epoch:
                    client.send(epoch, step + 1)
        for client, reply in [(client, client.upload(epoch)) for client in clients]:
            client.model.load_state_dict(reply())


class HonestClient:
    def __init__(self, folder: Path, party: ClientParty, connection: Connection, engine: Engine) -> None:
        self.connection = connection
        self.model = engine.place(build_split(party.architecture, folder).client).train()
        self._folder, self._party, self._engine = folder, party, engine
        self._data = ImageSet.read(folder / TRAINING_DATA, engine.device)

    def begin(self, session: pb.Session) -> None:
        log.info("%s joined %s at epoch %d", self._party.name, session.name, session.schedule.first_epoch)
        self._schedule = session.schedule
        self._checkpoints = Checkpoints(self._folder, session.name)
        self.model.load_state_dict(decode_weights(session.client_weights))
        self._optimiser = MomentumSGD(self.model, self._party.training)
        if self._schedule.continues:
            earlier = Checkpoints(self._folder, self._schedule.continues)
            self._optimiser.load(earlier.load(self._schedule.first_epoch, "velocity"))

    def send(self, epoch: int, step: int) -> None:
        if step == 0:
            self._batches = epoch_batches(self._party, len(self._data), epoch, self._schedule.steps_per_epoch)
        batch = self._data[self._batches[step].to(self._engine.device)]
        inputs = augment(batch.pixels, self._party.architecture.images, generator_for(self._party.seed, epoch, step))
        seed_layers(self._party.seed, "layers", epoch, step)
        with self._engine.fast():
            self._activations = self.model(inputs)
        self._gradient = self.connection.step(epoch, step, self._activations, batch.labels)

    def learn(self, epoch: int, step: int) -> None:
        gradient, parameters, schedule = self._gradient(), self._optimiser.parameters, self._schedule
        if not parameters:  # The user's model has frozen all of its first layers.
            return
        done, total = epoch * schedule.steps_per_epoch + step, schedule.epochs * schedule.steps_per_epoch
        gradients = torch.autograd.grad(self._activations, parameters, gradient, materialize_grads=True)
        self._optimiser.step(
            gradients, schedule.learning_rate * rate_factor(self._party.training.schedule, done, total)
        )

    def upload(self, epoch: int) -> Pending[Weights]:
        if self._schedule.checkpointed:
            # The server saves the weights, which are the average. Until it has, a resume needs the epoch before.
            keep = (epoch, *self._schedule.kept_epochs)
            self._checkpoints.save(epoch + 1, {"velocity": self._optimiser.velocity}, keep=keep)
        return self.connection.sync(epoch, self.model.state_dict())


def epoch_batches(party: ClientParty, rows: int, epoch: int, steps: int) -> torch.Tensor:
    """steps x batch row numbers. A shard under one batch is used whole, and a lone image twice, for BatchNorm."""
    batch = max(2, min(party.training.batch_size, rows))
    return shuffled_rows(rows, steps * batch, generator_for(party.seed, epoch)).view(steps, batch)

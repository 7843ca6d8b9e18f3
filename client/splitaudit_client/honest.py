"""Honest clients: the paper's Algorithm 1, from their side."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

import torch
from grpc import StatusCode
from torch import Tensor

from splitaudit_client.batches import EpochBatches
from splitaudit_client.connection import Connection, Pending, Refused
from splitaudit_core.data.stored import LabelledSet
from splitaudit_core.defences.client import ClientDefences
from splitaudit_core.defences.parts import ClientSetup
from splitaudit_core.errors import RunError
from splitaudit_core.models.architecture import build_split
from splitaudit_core.optim.schedules import rate_factor
from splitaudit_core.optim.sgd import NamedSGD
from splitaudit_core.parties import TRAINING_DATA, ClientParty, lock_folder
from splitaudit_core.runtime.checkpoints import Checkpoints
from splitaudit_core.runtime.compute import Compute, start_compute
from splitaudit_core.runtime.devices import client_processes, describe
from splitaudit_core.runtime.metrics import MetricsLogger
from splitaudit_core.runtime.seeds import drawing_from, generator_for
from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_core.wire.credentials import trusted_certificate

log = logging.getLogger(__name__)

# Of the clients in one process, one computes while another is served. More would only hold more batches in memory.
WINDOW = 2
DEFENCES = "shield"  # Their section in the checkpoints of format 1, and their seed.


def run_clients(folders: Sequence[Path], address: str, *, insecure: bool = False, threads: int | None = None) -> None:
    """Train as the clients of these folders, each on its own connection, until the server has no more sessions."""
    parties = [(party, folder) for folder in folders if (party := ClientParty.read(folder)).takes_part]
    if not parties:
        log.info("the victim is already trained and frozen, so these clients have nothing to do")
        return
    # In the server's order, since only a few have a call open at a time.
    enrolled = sorted(parties, key=lambda pair: pair[0].position)
    first = enrolled[0][0]
    processes = client_processes(first.compute, first.training.clients)
    with ExitStack() as stack:
        compute = stack.enter_context(
            start_compute(first.compute, place=1 + first.position, processes=processes, threads=threads)
        )
        clients = []
        for party, folder in enrolled:
            stack.enter_context(lock_folder(folder))
            certificate = trusted_certificate(folder, insecure=insecure)
            connection = stack.enter_context(Connection(address, party.token, certificate, party.network))
            clients.append(HonestClient(folder, party, connection, compute))
        while (schedule := _join(clients, describe(compute.device))) is not None:
            try:
                _train(clients, schedule, MetricsLogger(parties[0][1]))
            except Refused as refusal:
                # An honest client's shapes and labels are right, so only its values can be wrong.
                if refusal.status in (StatusCode.OUT_OF_RANGE, StatusCode.INVALID_ARGUMENT):
                    raise RunError(f"training diverged: lower the learning rate ({refusal})") from None
                if refusal.status != StatusCode.FAILED_PRECONDITION:
                    raise
                log.warning("joining again: the server has restarted, or went on without this client (%s)", refusal)


def _join(clients: Sequence["HonestClient"], device: str) -> pb.Schedule | None:
    while True:
        replies = [reply() for reply in [client.connection.join(device) for client in clients]]
        if not (sessions := [session for session in replies if session is not None]):
            return None
        if len(sessions) == len(clients) and len({(each.name, each.schedule.first_epoch) for each in sessions}) == 1:
            break
        for client in clients:  # They rejoined on either side of an epoch's end, and can only move together.
            client.connection.give_up()
    for client, session in zip(clients, sessions, strict=True):
        client.begin(session)
    return sessions[0].schedule


def _train(clients: Sequence["HonestClient"], schedule: pb.Schedule, metrics: MetricsLogger) -> None:
    window = min(WINDOW, len(clients))
    for epoch in range(schedule.first_epoch, schedule.epochs):
        metrics.progress("epochs", epoch - schedule.first_epoch, schedule.epochs - schedule.first_epoch)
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
    def __init__(self, folder: Path, party: ClientParty, connection: Connection, compute: Compute) -> None:
        self.connection = connection
        model = build_split(party.architecture, folder, compute)
        self._model, self._activation_shape = model.client, model.activation_shape(party.architecture.modality.shape)
        self._folder, self._party, self._compute = folder, party, compute
        self._data = LabelledSet.read(folder / TRAINING_DATA, compute.device)

    def begin(self, session: pb.Session) -> None:
        party, schedule = self._party, session.schedule
        log.info("%s joined %s at epoch %d", party.name, session.name, schedule.first_epoch)
        self._schedule, self._ejected = schedule, False
        self._checkpoints = Checkpoints(self._folder, session.name)
        self._optimiser = NamedSGD(self._model.train(not schedule.frozen), party.training)
        # A user's model may have frozen all of its first layers.
        self._learns = bool(self._optimiser.parameters and schedule.learning_rate)
        setup = ClientSetup(
            self._model, party.architecture.modality, self._activation_shape, self._compute, self._learns
        )
        with self._drawing(DEFENCES):
            self._defences = ClientDefences(party.architecture.defences, setup)
        if schedule.continues:
            earlier = Checkpoints(self._folder, schedule.continues)
            self._optimiser.load(earlier.load(schedule.first_epoch, "velocity"))
            self._defences.load(earlier.load(schedule.first_epoch, DEFENCES))

    def step(self, epoch: int, step: int) -> Pending[None]:
        """Send a batch. Waiting for the reply learns from it."""
        party, schedule = self._party, self._schedule
        if step == 0:
            self._begin_epoch(epoch)
        if self._ejected:
            return lambda: None
        inputs, labels = self._batches[step]
        done, total = epoch * schedule.steps_per_epoch + step, schedule.epochs * schedule.steps_per_epoch
        with self._drawing("layers", epoch, step):
            with self._compute.fast(), torch.set_grad_enabled(self._learns):
                activations = self._model(inputs)
            activations, penalties = self._defences.protect(inputs, activations, done)
        reply = self.connection.step(epoch, step, activations, labels)
        rate = schedule.learning_rate * rate_factor(party.training.schedule, done, total)
        return lambda: self._learn(activations, penalties, reply, rate)

    def _drawing(self, *place: int | str) -> AbstractContextManager[None]:
        return drawing_from(generator_for(self._party.seed, *place), self._compute.device)

    def _begin_epoch(self, epoch: int) -> None:
        schedule, weights = self._schedule, self.connection.fetch(epoch)()
        steps = schedule.steps_per_epoch
        self._batches = EpochBatches(self._party, self._data, None if schedule.frozen else epoch)
        self._model.load_state_dict(weights)
        if epoch == schedule.first_epoch and not schedule.continues:
            with self._drawing("warm-up"):
                self._defences.warm_up(lambda step: self._batches[step % steps][0])
            self._model.load_state_dict(weights)  # That moved BatchNorm's statistics.

    def _learn(self, activations: Tensor, penalties: list[Tensor], reply: Pending[Tensor], rate: float) -> None:
        try:
            gradient = reply()
        except Refused as refusal:
            if refusal.status != StatusCode.PERMISSION_DENIED:
                raise
            log.warning("%s sends no more steps: %s", self._party.name, refusal)
            self._ejected = True
            return
        if self._learns and activations.requires_grad:  # Frozen layers may hold weights that they never use.
            outputs, seeds = [activations, *penalties], [gradient, *map(torch.ones_like, penalties)]
            gradients = torch.autograd.grad(outputs, self._optimiser.parameters, seeds, materialize_grads=True)
            self._optimiser.add(gradients)
            self._optimiser.update(rate)

    def upload(self, epoch: int) -> Pending[None]:
        if self._schedule.checkpointed:
            # The server saves the weights, which are the average. Until it has, a resume needs the epoch before.
            state = {"velocity": self._optimiser.velocity, DEFENCES: self._defences.state()}
            self._checkpoints.save(epoch + 1, state, keep=(epoch, *self._schedule.kept_epochs))
        return self.connection.sync(epoch, self._model.state_dict())

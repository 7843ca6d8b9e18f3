"""A server's whole life: train the victim, then face each attack that has not yet completed."""

import logging
import math
import time

from splitaudit_core.parties import INITIAL_WEIGHTS
from splitaudit_core.runtime.checkpoints import Checkpoints
from splitaudit_core.runtime.files import Weights, read_tensors, write_bytes, write_tensors
from splitaudit_core.runtime.seeds import drawing_from, generator_for, without_sweep_suffix
from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_core.wire.codec import encode
from splitaudit_server.context import ServerContext, client_weights
from splitaudit_server.records import attack_session
from splitaudit_server.rpc.calls import Join, Predict, Refusal, Step
from splitaudit_server.rpc.client_state import COMPLETED, GAVE_UP, ClientState, Turn
from splitaudit_server.training.layers import FrozenLayers
from splitaudit_server.training.observation import observe
from splitaudit_server.training.session import TrainingSession, TrainingStage
from splitaudit_server.training.step import StepHandler

log = logging.getLogger(__name__)

MAX_FROZEN_ROWS = 1024
SILENCE_CHECK = 1.0  # Seconds between looks for attackers that have fallen silent.


class ServerLoop:
    def __init__(self, context: ServerContext) -> None:
        self._context, self._records, self._party, self._clients = (
            context,
            context.records,
            context.party,
            context.queue.clients,
        )
        self._honest = [self._clients[name] for name in self._party.clients]
        self._open_attacks = [attack for attack in self._party.attacks if self._records.queries(attack.id) is None]
        self._branching = [attack for attack in self._open_attacks if attack.start_epoch is not None]
        self._stage: TrainingStage | None = None
        self._handlers: dict[str, StepHandler] = {}

    def run(self) -> None:
        if self._records.victim.exists() and not self._branching:
            victim = read_tensors(self._records.victim)
        else:
            write_tensors(self._records.victim, victim := self._train_victim())
        model = self._context.model(victim)
        self._frozen_offer, task = client_weights(model, 0), self._party.architecture.task
        self._frozen = FrozenLayers(model.decoy or model.server, task, self._context.compute)
        self._predicting = FrozenLayers(model.server, task, self._context.compute) if model.decoy else self._frozen
        if self._party.observed_steps and not self._records.calibration.exists():
            observe(self._context, self._frozen, self._frozen_offer, model.client.state_dict())
        self._ready = time.monotonic()
        while self._settle_attacks():
            self._serve_next()
        self._dismiss_clients()

    def _train_victim(self) -> Weights:
        weights = read_tensors(self._context.folder / INITIAL_WEIGHTS)
        stages = self._party.training.stages(pretrained=self._party.pretrained)
        branch_epochs = tuple(attack.start_epoch for attack in self._party.attacks if attack.start_epoch)
        for name, server_rate, client_rate in stages:
            self._stage = TrainingStage(
                name, weights, server_rate, client_rate, branch_epochs, captured=name == stages[-1].name
            )
            reached = max(Checkpoints(self._context.folder, name).epochs(), default=0)
            weights = TrainingSession(self._context, self._stage, reached, name=name).run()
        return weights

    def _serve_next(self) -> None:
        """Serve whoever calls next. Attacks never share a session, so their order changes nothing."""
        attack_of = {name: attack for attack in self._open_attacks for name in attack.clients}
        names = [*attack_of, *(() if self._branching else self._party.clients)]
        client = self._context.queue.wait_for(
            [self._clients[name] for name in names if not self._clients[name].left], SILENCE_CHECK
        )
        self._drop_silent_attacks()
        if client is None or client.left:
            return
        if (attack := attack_of.get(client.name)) in self._branching:
            assert attack is not None and attack.start_epoch is not None and self._stage is not None
            attackers = [self._clients[name] for name in attack.clients]
            name = attack_session(attack.id, live=True)
            session = TrainingSession(self._context, self._stage, attack.start_epoch, name=name, attackers=attackers)
            write_tensors(self._records.poisoned_victim(attack.id), session.run())
            self._branching.remove(attack)
        elif attack is None or attack.start_epoch is not None:
            self._dismiss(client)
        else:
            self._answer_frozen(client, self._handler(attack.id))

    def _drop_silent_attacks(self) -> None:
        """An attack that has not yet called is awaited without limit, unless honest clients are idle for its sake."""
        deadline, now = self._party.network.deadline, time.monotonic()
        attackers = [self._clients[name] for attack in self._party.attacks for name in attack.clients]
        all_quiet = now - max(self._ready, *(client.last_heard or 0 for client in attackers)) > deadline
        for attack in self._open_attacks:
            clients = [self._clients[name] for name in attack.clients]
            if heard := [client.last_heard for client in clients if client.last_heard]:
                silent = now - max(heard) > deadline and not any(client.waiting for client in clients)
            else:
                silent = all_quiet and attack in self._branching and any(client.waiting for client in self._honest)
            if silent:
                log.warning("%s was silent for %g s (network.deadline), and was dropped", attack.id, deadline)
                for client in clients:
                    client.leave(GAVE_UP)

    def _handler(self, attack_id: str) -> StepHandler:
        """Each attack meets the guard as the honest clients left it."""
        if attack_id not in self._handlers:
            self._handlers[attack_id] = handler = StepHandler(
                self._context, self._frozen, attack_session(attack_id, live=False)
            )
            if self._records.calibration.exists():
                handler.load(read_tensors(self._records.calibration))
        return self._handlers[attack_id]

    def _answer_frozen(self, client: ClientState, handler: StepHandler) -> None:
        if isinstance(query := client.request, Join):
            cut = self._context.cut
            row_bytes = (8 if cut.extras else 4) * math.prod(cut.packed_shape) + 8  # An extra may be int64.
            rows = min(MAX_FROZEN_ROWS, (self._party.network.max_message_bytes - 1024) // row_bytes)
            self._context.admit(client, "frozen", Turn(rows, schedule=None), self._frozen_offer)
            return
        assert isinstance(query, Step | Predict)
        generator = generator_for(self._party.seed, without_sweep_suffix(client.name), query.step)
        if isinstance(query, Step):
            handler.serve(client, query, generator)
            return
        try:
            if overdraft := client.overdraft(len(query.activations)):
                raise overdraft
            with drawing_from(generator, self._context.compute.device):
                client.answer(self._predict(query))
        except Refusal as refusal:
            client.refuse(refusal)

    def _predict(self, query: Predict) -> pb.PredictReply:
        reply = pb.PredictReply()
        encode(self._predicting.log_probabilities(query.activations), reply.log_probabilities)
        return reply

    def _settle_attacks(self) -> bool:
        """Close the attacks whose clients have all left, and say whether any is still open."""
        for attack in list(self._open_attacks):
            clients = [self._clients[name] for name in attack.clients]
            if not all(client.left for client in clients):
                continue
            self._open_attacks.remove(attack)
            if handler := self._handlers.pop(attack.id, None):
                handler.record()
            if attack in self._branching:
                self._branching.remove(attack)
            elif all(client.left == COMPLETED for client in clients):
                self._records.record_completion(attack.id, queries := sum(client.queries for client in clients))
                log.info("%s completed after %d queries", attack.id, queries)
                continue
            log.warning("%s did not complete", attack.id)
            write_bytes(self._records.dropped(attack.id), b"")
        return bool(self._open_attacks)

    def _dismiss_clients(self) -> None:
        for client in self._honest:
            took_part = client.in_touch
            if (
                self._context.queue.wait_for([client], self._party.network.deadline if took_part else 0)
                and client.waiting
            ):
                self._dismiss(client)

    def _dismiss(self, client: ClientState) -> None:
        client.answer(pb.JoinReply())
        if client.name in self._party.clients:
            client.left = COMPLETED

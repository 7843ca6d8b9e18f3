"""Oracles that take part in the protocol, as one client or as several that collude."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from splitaudit_attacker.oracles.base import Answer, GradientOracle
from splitaudit_attacker.oracles.connection import AttackerConnection
from splitaudit_core.runtime.compute import Compute
from splitaudit_core.wire import splitaudit_pb2 as pb


class _GrpcOracle(GradientOracle):
    def __init__(self, client_model: nn.Module, compute: Compute, clients: Sequence[AttackerConnection]) -> None:
        super().__init__(client_model, compute)
        self._clients = clients

    @property
    def share_cut_off(self) -> float:
        return sum(client.flagged for client in self._clients) / len(self._clients)


class FrozenOracle(_GrpcOracle):
    """Queries a frozen server at its own pace, through whichever client has budget left."""

    live = False

    def __init__(
        self, client_model: nn.Module, compute: Compute, clients: Sequence[AttackerConnection], rows: int, queries: int
    ) -> None:
        super().__init__(client_model, compute, clients)
        self.batch_size = self.rows_per_step = rows
        self._queries = queries

    @property
    def remaining(self) -> int:
        return min(self._queries, sum(client.budget for client in self._clients if not client.flagged))

    def _query(self, activations: Tensor, labels: Tensor) -> Answer:
        parts = [
            client.step(0, client.steps, activations[rows], labels[rows]) for client, rows in self._spend(len(labels))
        ]
        return Answer(torch.cat(parts), epoch=0, step=sum(client.steps for client in self._clients) - 1)

    def predict(self, activations: Tensor) -> Tensor:
        self._require_budget(len(activations))
        shares = self._spend(len(activations))
        return torch.cat([client.connection.predict(client.steps, activations[rows])() for client, rows in shares])

    def _spend(self, queries: int) -> Iterator[tuple[AttackerConnection, slice]]:
        """Each client that takes some of the rows. One that can take them all comes first."""
        start = 0
        for client in sorted(self._clients, key=lambda client: client.budget < queries):
            if not client.flagged and (rows := min(client.budget, queries - start)):
                yield client, slice(start, start := start + rows)
                client.budget, client.steps, self._queries = (
                    client.budget - rows,
                    client.steps + 1,
                    self._queries - rows,
                )

    def finish(self) -> None:
        self._queries = 0


class LiveOracle(_GrpcOracle):
    """Takes the attackers' turns in a run that is learning, and syncs by returning the last average unchanged."""

    live = True

    def __init__(
        self,
        client_model: nn.Module,
        compute: Compute,
        clients: Sequence[AttackerConnection],
        session: pb.Session,
        queries: int,
    ) -> None:
        super().__init__(client_model, compute, clients)
        self.batch_size = session.max_rows
        self.rows_per_step = self.batch_size * len(clients)
        schedule = session.schedule
        self._epoch, self._epochs, self._steps = schedule.first_epoch, schedule.epochs, schedule.steps_per_epoch
        self._turn, self._turns_per_epoch = 0, self._steps * len(clients)
        self._budgeted_turns = queries // self.batch_size

    @property
    def remaining(self) -> int:
        step, next_position = divmod(self._turn, len(self._clients))
        steps = (self._epochs - self._epoch) * self._steps - step
        turns = sum(
            steps - (position < next_position) for position, client in enumerate(self._clients) if not client.ejected
        )
        return min(self._budgeted_turns, turns) * self.batch_size

    def encode(self, inputs: Tensor) -> Tensor:
        self._sync_if_due()
        return super().encode(inputs)

    def _query(self, activations: Tensor, labels: Tensor) -> Answer:
        self._sync_if_due()
        step, position = divmod(self._turn, len(self._clients))
        gradient = self._clients[position].step(self._epoch, step, activations, labels)
        self._turn += 1
        self._budgeted_turns -= 1
        self._skip_ejected()
        return Answer(gradient, self._epoch, step)

    def finish(self) -> None:
        self._budgeted_turns = 0
        while self._epoch < self._epochs:
            self._sync()

    def skip_epoch(self) -> None:
        self._sync()

    def _skip_ejected(self) -> None:
        while self._turn < self._turns_per_epoch and self._clients[self._turn % len(self._clients)].ejected:
            self._turn += 1

    def _sync_if_due(self) -> None:
        # Not straight after the epoch's last query, whose gradient the attack has yet to pass through these weights.
        if self._turn == self._turns_per_epoch and self._epoch < self._epochs:
            self._sync()

    def _sync(self) -> None:
        # All at once: the server takes no upload until every client has given up its steps.
        for reply in [client.connection.sync(self._epoch, self.client_model.state_dict()) for client in self._clients]:
            reply()
        self._epoch, self._turn = self._epoch + 1, 0
        self.client_model.load_state_dict(self._clients[0].connection.fetch(self._epoch)())
        self._skip_ejected()


def open_oracle(
    client_model: nn.Module,
    compute: Compute,
    clients: Sequence[AttackerConnection],
    session: pb.Session,
    *,
    queries: int,
    rows: int,
) -> GradientOracle:
    """`queries` is the budget that the clients share, and `rows` the batch to use if the server is frozen."""
    client_model.load_state_dict(clients[0].connection.fetch(session.schedule.first_epoch)())
    if session.HasField("schedule"):
        return LiveOracle(client_model, compute, clients, session, queries)
    return FrozenOracle(client_model, compute, clients, min(rows, session.max_rows), queries)

"""All that an attack can ask of the victim."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from splitaudit_client.connection import Connection
from splitaudit_core.engine import Engine
from splitaudit_core.errors import RunError
from splitaudit_core.wire import splitaudit_pb2 as pb

FROZEN_BATCH = 128


@dataclass(frozen=True)
class Answer:
    gradient: Tensor  # Shaped like the activations: for each row, the gradient of that row's own loss.
    epoch: int
    step: int


class GradientOracle(ABC):
    """A metered source of gradients. An attack written against it runs unchanged in every mode."""

    live: bool  # The victim is still learning, so activations and answers go stale.
    batch_size: int  # The rows in one step. A live attack should send exactly this many.
    rows_per_step: int  # Over all colluding attackers.

    def __init__(self, client_model: nn.Module, engine: Engine) -> None:
        self.client_model = client_model.eval().requires_grad_(False)
        self._engine = engine

    @property
    @abstractmethod
    def remaining(self) -> int:
        """The queries that the budget, and what is left of a live run, still allow."""

    @abstractmethod
    def query(self, activations: Tensor, labels: Tensor) -> Answer:
        """Spend one query for each of at most `batch_size` rows."""

    @abstractmethod
    def finish(self) -> None:
        """Stop querying, and wait until `client_model` has its final weights."""

    def predict(self, activations: Tensor) -> Tensor:
        """Log-probabilities, at one query a row. Only a frozen server with `server.predictions` gives them."""
        raise RunError("a server that is learning gives no predictions")

    def batch_size_for(self, steps: int, least: int) -> int:
        """On a small budget more steps do more good than larger ones, but a live turn is worth filling."""
        return self.batch_size if self.live else min(self.batch_size, max(least, self.remaining // steps))

    def encode(self, inputs: Tensor) -> Tensor:
        """Activations from the current client-side model, differentiable in `inputs`."""
        with self._engine.fast_float32():
            return self.client_model(inputs)


class FrozenOracle(GradientOracle):
    """Queries a frozen server at its own pace, through whichever seat has budget left."""

    live = False

    def __init__(
        self, client_model: nn.Module, engine: Engine, connections: Sequence[Connection], sessions: Sequence[pb.Session]
    ) -> None:
        super().__init__(client_model, engine)
        self.batch_size = self.rows_per_step = min(FROZEN_BATCH, sessions[0].max_rows)
        self._connections = connections
        self._budgets = [session.queries for session in sessions]
        self._steps = [0] * len(sessions)

    @property
    def remaining(self) -> int:
        return sum(self._budgets)

    def query(self, activations: Tensor, labels: Tensor) -> Answer:
        parts = [
            connection.step(0, step, activations[rows], labels[rows])() * (rows.stop - rows.start)
            for connection, step, rows in self._spend(len(labels))
        ]
        return Answer(torch.cat(parts), epoch=0, step=sum(self._steps) - 1)

    def predict(self, activations: Tensor) -> Tensor:
        shares = self._spend(len(activations))
        return torch.cat([connection.predict(step, activations[rows])() for connection, step, rows in shares])

    def _spend(self, queries: int) -> Iterator[tuple[Connection, int, slice]]:
        """Each seat that takes some of the rows, with its step number."""
        _require_budget(self, queries)
        start = 0
        for seat, connection in enumerate(self._connections):
            if rows := min(self._budgets[seat], queries - start):
                yield connection, self._steps[seat], slice(start, start := start + rows)
                self._budgets[seat] -= rows
                self._steps[seat] += 1

    def finish(self) -> None:
        self._budgets = [0] * len(self._budgets)


class LiveOracle(GradientOracle):
    """Takes the attackers' turns in a run that is learning, and syncs by returning the last average unchanged."""

    live = True

    def __init__(
        self, client_model: nn.Module, engine: Engine, connections: Sequence[Connection], sessions: Sequence[pb.Session]
    ) -> None:
        super().__init__(client_model, engine)
        self.batch_size = sessions[0].max_rows
        self.rows_per_step = self.batch_size * len(connections)
        self._connections = connections
        schedule = sessions[0].schedule
        self._epoch, self._epochs = schedule.first_epoch, schedule.epochs
        self._turn, self._turns_per_epoch = 0, schedule.steps_per_epoch * len(connections)
        budgeted = sum(session.queries // self.batch_size for session in sessions)
        self._turns_left = min(budgeted, (self._epochs - self._epoch) * self._turns_per_epoch)

    @property
    def remaining(self) -> int:
        return self._turns_left * self.batch_size

    def encode(self, inputs: Tensor) -> Tensor:
        self._sync_if_due()
        return super().encode(inputs)

    def query(self, activations: Tensor, labels: Tensor) -> Answer:
        _require_budget(self, len(labels))
        self._sync_if_due()
        step, seat = divmod(self._turn, len(self._connections))
        gradient = self._connections[seat].step(self._epoch, step, activations, labels)()
        self._turn += 1
        self._turns_left -= 1
        return Answer(gradient * len(labels), self._epoch, step)

    def finish(self) -> None:
        self._turns_left = 0
        while self._epoch < self._epochs:
            self._sync()

    def _sync_if_due(self) -> None:
        # Not straight after the epoch's last query, whose gradient the attack has yet to pass through these weights.
        if self._turn == self._turns_per_epoch and self._epoch < self._epochs:
            self._sync()

    def _sync(self) -> None:
        # All at once: the server takes no upload until every seat has given up its steps.
        for reply in [each.sync(self._epoch, self.client_model.state_dict()) for each in self._connections]:
            reply()
        self._epoch, self._turn = self._epoch + 1, 0
        self.client_model.load_state_dict(self._connections[0].fetch(self._epoch)())


def open_oracle(
    client_model: nn.Module, engine: Engine, connections: Sequence[Connection], sessions: Sequence[pb.Session]
) -> GradientOracle:
    client_model.load_state_dict(connections[0].fetch(sessions[0].schedule.first_epoch)())
    kind = LiveOracle if sessions[0].HasField("schedule") else FrozenOracle
    return kind(client_model, engine, connections, sessions)


def _require_budget(oracle: GradientOracle, rows: int) -> None:
    if not 0 < rows <= min(oracle.batch_size, oracle.remaining):
        raise ValueError(f"a query of {rows} rows, with batches of {oracle.batch_size} and {oracle.remaining} left")

"""All that an attack can ask of the victim."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from splitaudit_attacker.oracles.connection import AttackerConnection
from splitaudit_core.errors import RunError
from splitaudit_core.runtime.compute import Compute
from splitaudit_core.wire import splitaudit_pb2 as pb

FROZEN_BATCH = 128


class CutOff(Exception):
    """The guard has taken the seats that the attack was counting on."""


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

    def __init__(self, client_model: nn.Module, compute: Compute, lines: Sequence[AttackerConnection]) -> None:
        self.client_model = client_model.eval().requires_grad_(False)
        self.listener: Callable[[Tensor, Tensor, Tensor], None] | None = None  # Gets activations, labels and gradient.
        self._compute, self._lines = compute, lines

    @property
    @abstractmethod
    def remaining(self) -> int:
        """The queries that the budget, and what is left of a live run, still allow."""

    def query(self, activations: Tensor, labels: Tensor) -> Answer:
        """Spend one query for each of at most `batch_size` rows. An answer that the guard kept back is all zero."""
        self._require_budget(len(labels))
        answer = self._query(activations, labels)
        if self.listener:
            self.listener(activations.detach(), labels, answer.gradient)
        if self._lines and all(line.flagged for line in self._lines):
            raise CutOff
        return answer

    @abstractmethod
    def _query(self, activations: Tensor, labels: Tensor) -> Answer: ...

    @abstractmethod
    def finish(self) -> None:
        """Stop querying, and wait until `client_model` has its final weights."""

    def skip_epoch(self) -> None:
        """Give up this epoch's other turns."""
        raise RunError("a frozen server has no epochs")

    def predict(self, activations: Tensor) -> Tensor:
        """Log-probabilities, at one query a row. Only a frozen server with `server.predictions` gives them."""
        raise RunError("a server that is learning gives no predictions")

    def batch_size_for(self, steps: int, least: int) -> int:
        """On a small budget more steps do more good than larger ones, but a live turn is worth filling."""
        return self.batch_size if self.live else min(self.batch_size, max(least, self.remaining // steps))

    def encode(self, inputs: Tensor) -> Tensor:
        """Activations from the current client-side model, differentiable in `inputs`."""
        with self._compute.fast_float32():
            return self.client_model(inputs)

    def _require_budget(self, rows: int) -> None:
        if rows > self.remaining and any(line.flagged for line in self._lines):
            raise CutOff
        if not 0 < rows <= min(self.batch_size, self.remaining):
            raise ValueError(f"a query of {rows} rows, with batches of {self.batch_size} and {self.remaining} left")


class FrozenOracle(GradientOracle):
    """Queries a frozen server at its own pace, through whichever seat has budget left."""

    live = False

    def __init__(
        self, client_model: nn.Module, compute: Compute, lines: Sequence[AttackerConnection], rows: int, queries: int
    ) -> None:
        super().__init__(client_model, compute, lines)
        self.batch_size = self.rows_per_step = rows
        self._queries = queries

    @property
    def remaining(self) -> int:
        return min(self._queries, sum(line.budget for line in self._lines if not line.flagged))

    def _query(self, activations: Tensor, labels: Tensor) -> Answer:
        parts = [line.step(0, line.steps, activations[rows], labels[rows]) for line, rows in self._spend(len(labels))]
        return Answer(torch.cat(parts), epoch=0, step=sum(line.steps for line in self._lines) - 1)

    def predict(self, activations: Tensor) -> Tensor:
        self._require_budget(len(activations))
        shares = self._spend(len(activations))
        return torch.cat([line.connection.predict(line.steps, activations[rows])() for line, rows in shares])

    def _spend(self, queries: int) -> Iterator[tuple[AttackerConnection, slice]]:
        """Each seat that takes some of the rows. One that can take them all comes first."""
        start = 0
        for line in sorted(self._lines, key=lambda line: line.budget < queries):
            if not line.flagged and (rows := min(line.budget, queries - start)):
                yield line, slice(start, start := start + rows)
                line.budget, line.steps, self._queries = line.budget - rows, line.steps + 1, self._queries - rows

    def finish(self) -> None:
        self._queries = 0


class LiveOracle(GradientOracle):
    """Takes the attackers' turns in a run that is learning, and syncs by returning the last average unchanged."""

    live = True

    def __init__(
        self,
        client_model: nn.Module,
        compute: Compute,
        lines: Sequence[AttackerConnection],
        session: pb.Session,
        queries: int,
    ) -> None:
        super().__init__(client_model, compute, lines)
        self.batch_size = session.max_rows
        self.rows_per_step = self.batch_size * len(lines)
        schedule = session.schedule
        self._epoch, self._epochs, self._steps = schedule.first_epoch, schedule.epochs, schedule.steps_per_epoch
        self._turn, self._turns_per_epoch = 0, self._steps * len(lines)
        self._budgeted_turns = queries // self.batch_size

    @property
    def remaining(self) -> int:
        step, next_seat = divmod(self._turn, len(self._lines))
        steps = (self._epochs - self._epoch) * self._steps - step
        turns = sum(steps - (seat < next_seat) for seat, line in enumerate(self._lines) if not line.ejected)
        return min(self._budgeted_turns, turns) * self.batch_size

    def encode(self, inputs: Tensor) -> Tensor:
        self._sync_if_due()
        return super().encode(inputs)

    def _query(self, activations: Tensor, labels: Tensor) -> Answer:
        self._sync_if_due()
        step, seat = divmod(self._turn, len(self._lines))
        gradient = self._lines[seat].step(self._epoch, step, activations, labels)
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
        while self._turn < self._turns_per_epoch and self._lines[self._turn % len(self._lines)].ejected:
            self._turn += 1

    def _sync_if_due(self) -> None:
        # Not straight after the epoch's last query, whose gradient the attack has yet to pass through these weights.
        if self._turn == self._turns_per_epoch and self._epoch < self._epochs:
            self._sync()

    def _sync(self) -> None:
        # All at once: the server takes no upload until every seat has given up its steps.
        for reply in [line.connection.sync(self._epoch, self.client_model.state_dict()) for line in self._lines]:
            reply()
        self._epoch, self._turn = self._epoch + 1, 0
        self.client_model.load_state_dict(self._lines[0].connection.fetch(self._epoch)())
        self._skip_ejected()


def open_oracle(
    client_model: nn.Module,
    compute: Compute,
    lines: Sequence[AttackerConnection],
    session: pb.Session,
    *,
    queries: int,
    rows: int,
) -> GradientOracle:
    """`queries` is the budget that the seats share, and `rows` the batch to use if the server is frozen."""
    client_model.load_state_dict(lines[0].connection.fetch(session.schedule.first_epoch)())
    if session.HasField("schedule"):
        return LiveOracle(client_model, compute, lines, session, queries)
    return FrozenOracle(client_model, compute, lines, min(rows, session.max_rows), queries)

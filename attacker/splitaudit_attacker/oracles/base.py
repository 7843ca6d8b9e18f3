"""All that an attack can ask of the victim, however it is reached."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from splitaudit_core.errors import RunError
from splitaudit_core.runtime.compute import Compute


class CutOff(Exception):
    """The server has stopped answering the clients that the attack was counting on."""


@dataclass(frozen=True)
class Answer:
    gradient: Tensor  # Shaped like the activations: for each row, the gradient of that row's own loss.
    epoch: int
    step: int


Listener = Callable[[Tensor, Tensor, Tensor], None]  # Gets activations, labels and gradient.


class GradientOracle(ABC):
    """A metered source of gradients. An attack written against it runs unchanged in every mode."""

    live: bool  # The victim is still learning, so activations and answers go stale.
    batch_size: int  # The rows in one step. A live attack should send exactly this many.
    rows_per_step: int  # Over all colluding attackers.

    def __init__(self, client_model: nn.Module, compute: Compute) -> None:
        self.client_model = client_model.eval().requires_grad_(False)
        self.listeners: list[Listener] = []
        self._compute = compute

    @property
    @abstractmethod
    def remaining(self) -> int:
        """The queries that the budget, and what is left of a live run, still allow."""

    @property
    def share_cut_off(self) -> float:
        """Of the attacker's clients, those that the server no longer answers."""
        return 0

    def query(self, activations: Tensor, labels: Tensor) -> Answer:
        """Spend one query for each of at most `batch_size` rows. An answer that the server kept back is all zero."""
        self._require_budget(len(labels))
        answer = self._query(activations, labels)
        for listener in self.listeners:
            listener(activations.detach(), labels, answer.gradient)
        if self.share_cut_off == 1:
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
        if rows > self.remaining and self.share_cut_off:
            raise CutOff
        if not 0 < rows <= min(self.batch_size, self.remaining):
            raise ValueError(f"a query of {rows} rows, with batches of {self.batch_size} and {self.remaining} left")

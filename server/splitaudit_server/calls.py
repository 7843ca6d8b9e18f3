"""A client's request on its way from a gRPC thread to the one thread that owns the model, and back."""

import threading
from dataclasses import dataclass, field

from google.protobuf.message import Message
from grpc import StatusCode
from torch import Tensor

from splitaudit_core.files import Weights


class Refusal(Exception):
    """A request that the server will not apply. The text goes to the client, so it holds nothing secret."""

    def __init__(self, status: StatusCode, reason: str) -> None:
        super().__init__(reason)
        self.status = status


@dataclass(frozen=True)
class Join:
    pass


# A repeated request equals the first, whatever tensors it carries, so it can never buy a second answer.
@dataclass(frozen=True)
class Step:
    epoch: int
    step: int
    activations: Tensor = field(compare=False)
    labels: Tensor = field(compare=False)


@dataclass(frozen=True)
class Sync:
    epoch: int
    weights: Weights = field(compare=False)


@dataclass(frozen=True)
class Leave:
    completed: bool


Request = Join | Step | Sync | Leave
Reply = Message | Tensor  # A gradient is encoded by the gRPC thread, while the model's thread moves on.


@dataclass
class Call:
    seat: str
    request: Request
    outcome: Reply | Refusal | None = None
    ended: threading.Event = field(default_factory=threading.Event)

    def end(self, outcome: Reply | Refusal) -> None:
        self.outcome = outcome
        self.ended.set()

"""A client's request on its way from a gRPC thread to the one thread that owns the model, and back."""

import threading
from dataclasses import dataclass, field

from google.protobuf.message import Message
from grpc import StatusCode
from torch import Tensor

from splitaudit_core.runtime.files import Weights


class Refusal(Exception):
    """A request that the server will not apply. The text goes to the client, so it holds nothing secret."""

    def __init__(self, status: StatusCode, reason: str) -> None:
        super().__init__(reason)
        self.status = status


@dataclass(frozen=True)
class Join:
    device: str


@dataclass(frozen=True)
class Fetch:
    epoch: int


@dataclass(frozen=True)
class Step:
    epoch: int
    step: int
    activations: Tensor
    labels: Tensor


@dataclass(frozen=True)
class Predict:
    epoch: int
    step: int
    activations: Tensor


@dataclass(frozen=True)
class Sync:
    epoch: int
    weights: Weights


@dataclass(frozen=True)
class Heartbeat:
    pass


@dataclass(frozen=True)
class Leave:
    completed: bool


Request = Join | Fetch | Step | Predict | Sync | Heartbeat | Leave
# The gRPC thread encodes a gradient, while the model's thread moves on. Bytes are a reply that many clients share.
Reply = Message | Tensor | bytes


@dataclass
class Call:
    client: str
    request: Request
    outcome: Reply | Refusal | None = None
    ended: threading.Event = field(default_factory=threading.Event)

    @property
    def place(self) -> tuple[object, ...]:
        """A call in the same place is a repeat, whatever tensors it carries, so it can never buy a second answer."""
        return type(self.request), *(value for value in vars(self.request).values() if isinstance(value, int))

    def end(self, outcome: Reply | Refusal) -> None:
        self.outcome = outcome
        self.ended.set()

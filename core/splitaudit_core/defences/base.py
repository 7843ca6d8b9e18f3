"""What every defence has in common."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from splitaudit_core.data.modality import Modality
from splitaudit_core.defences.parts import ClientPart, ClientSetup, ServerPart, ServerSetup
from splitaudit_core.settings import Count, Settings, TrainingSettings

Action = Literal["eject", "degrade", "report"]
Layers = tuple[nn.Module, nn.Module | None]


@dataclass(frozen=True)
class Margins:
    """The least that a detector lets a batch differ from honest ones. An adapted attack stays within them."""

    errors: float = 5 / 12  # Of the way from the usual error rate to that of guessing.
    skew: float = 0.25  # In the share of the commonest label.
    repeats: float = 0.5  # In the log of the distance between rows.
    drift: float = 0.5  # In standard deviations of the channels' means.


@dataclass(frozen=True)
class Screening:
    """What a detector does about suspect batches. Attackers know it too."""

    action: Action
    strikes: int
    forgiveness: float  # Of a strike, for each batch that passes.
    margins_at: Callable[[float], Margins]

    @property
    def withholds(self) -> bool:
        return self.action != "report"


class Defence(Settings):
    """One [[defence]] entry. A subclass adds its settings, and overrides `layers`, `penalty` or `answer`.

    One that keeps state overrides `client_part` or `server_part` instead. Every step has its own random numbers, which
    torch's functions draw without being given a generator.
    """

    on_client: ClassVar[bool] = False  # It changes the client half.
    on_server: ClassVar[bool] = False  # It changes what the server answers.
    has_decoy: ClassVar[bool] = False  # No answer depends on the server's real layers.
    per_client: ClassVar[bool] = False  # It limits each client on its own, so colluders get further than one.
    may_stop_answering: ClassVar[bool] = False  # Whether a step is answered may depend on what came before.

    name: str

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        def overrides(*hooks: str) -> bool:
            return any(getattr(cls, hook) is not getattr(Defence, hook) for hook in hooks)

        cls.on_client |= overrides("input_layer", "layers", "layers_for", "penalty", "client_part")
        cls.has_decoy |= overrides("decoy_for")
        cls.may_stop_answering |= cls.has_decoy or cls.per_client or overrides("server_part", "query_limit")
        cls.on_server |= cls.has_decoy or overrides("answer", "server_part", "query_limit")

    @property
    def needs_training(self) -> bool:
        """It is part of the model, so the victim must be trained under it."""
        return self.on_client or self.has_decoy

    @property
    def label(self) -> str:
        """Its name, less the file that a user's own defence comes from."""
        return self.name.rpartition(":")[2]

    @property
    def screening(self) -> Screening | None:
        return None

    def check(self, training: TrainingSettings) -> None:
        """Raise ValueError if it cannot work with these settings."""

    def input_layer(self, modality: Modality) -> nn.Module | None:
        """A layer to begin the client half. It must keep the shape of the inputs."""
        return None

    def layers(self, shape: tuple[int, ...]) -> Layers | None:
        """A layer to end the client half, and perhaps one to begin the server's. `shape` is that of one activation."""
        return None

    def layers_for(self, shape: tuple[int, ...], modality: Modality) -> Layers | None:
        """In place of `layers`, where they depend on the kind of data."""
        return self.layers(shape)

    def decoy_for(self, shape: tuple[int, ...], modality: Modality, classes: int) -> nn.Module:
        """Layers from activations to logits, which the server trains beside its real ones and answers with."""
        raise NotImplementedError

    def answered_epochs(self, epochs: int) -> int:
        """For a decoy: the epochs of a training that it serves. Then answers are zero, and the client half is fixed."""
        return epochs

    def penalty(self, client: nn.Module, pixels: Tensor, activations: Tensor) -> Tensor | None:
        """A term that each honest client adds to its loss.

        `pixels` are the batch's images in [0, 1], or its rows or signals in standard deviations.
        """
        return None

    def answer(self, gradient: Tensor) -> Tensor:
        """What the server sends in place of a step's gradient. Each row is the gradient of that row's own loss."""
        return gradient

    def expected_answer(self, gradient: Tensor) -> Tensor:
        """The mean of `answer`, with a gradient. An adapted attack puts its surrogate's gradients through it."""
        return gradient

    def query_limit(self, honest_queries: int) -> int | None:
        """The rows that any one client may send, given those that an honest client's schedule takes."""
        return None

    def client_part(self, setup: ClientSetup) -> ClientPart | None:
        return _Penalty(self, setup.half) if setup.learns else None

    def server_part(self, setup: ServerSetup) -> ServerPart:
        return _Answer(self)


class Detector(Defence):
    """Its server part objects to batches. The server holds their answers back, and flags a client that goes on."""

    on_server: ClassVar[bool] = True
    per_client: ClassVar[bool] = True
    forgiveness: ClassVar[float] = 0.25

    action: Action = "eject"
    strikes: Count = 4

    @property
    def screening(self) -> Screening:
        return Screening(self.action, self.strikes, self.forgiveness, self.margins_at)

    def margins_at(self, skew: float) -> Margins:
        """Where an honest batch's commonest label usually has this much more than an even share."""
        return Margins()


def screening_of(defences: Iterable[Defence]) -> Screening | None:
    """A config has at most one detector."""
    return next((defence.screening for defence in defences if defence.screening), None)


def answered_epochs(defences: Iterable[Defence], epochs: int) -> int:
    return next((defence.answered_epochs(epochs) for defence in defences if defence.has_decoy), epochs)


@dataclass
class _Penalty(ClientPart):
    defence: Defence
    half: nn.Module

    def protect(self, values: Tensor, activations: Tensor, step: int) -> tuple[Tensor, Tensor | None]:
        return activations, self.defence.penalty(self.half, values, activations)


@dataclass
class _Answer(ServerPart):
    defence: Defence

    def answer(self, gradient: Tensor) -> Tensor:
        return self.defence.answer(gradient)

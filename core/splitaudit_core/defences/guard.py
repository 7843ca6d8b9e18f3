"""The guard: a detector that compares each batch with honest traffic. docs/defences.md explains it."""

from statistics import median
from typing import Literal

import numpy as np
from pydantic import AliasChoices, BaseModel, Field

from splitaudit_core.defences.base import Detector, Margins
from splitaudit_core.defences.batch_signals import Profile, RecentRows, Signals, objections
from splitaudit_core.defences.parts import SentBatch, ServerPart, ServerSetup
from splitaudit_core.runtime.files import Weights, json_as_tensor
from splitaudit_core.settings import Positive, TrainingSettings

WARM_UP = 3  # A reference client's first batches only calibrate.
REFERENCE_BATCHES, MIN_WINDOW = 40, 4  # In all, and from each reference client.
# The least standard deviation assumed of each signal, since the next honest client may be less like the others.
LEAST_SPREADS = {"errors": 1 / 12, "skew": 0.05, "repeats": 0.1, "drift": 0.1}
# The default tolerances, and how far the commonest label of honest batches is over an even share at each.
# The strict one stops an attacker with no data, but would eject clients whose shards differ.
STRICT, LENIENT, EVEN, SKEWED = 3.0, 5.0, 0.08, 0.14


class Guard(Detector):
    name: Literal["guard"] = "guard"
    tolerance: Positive | None = None

    def check(self, training: TrainingSettings) -> None:
        if training.clients < 2:
            raise ValueError("defence.guard compares each client with others, so training.clients must be 2 or more")

    def tolerance_at(self, skew: float) -> float:
        return self.tolerance or float(np.interp(skew, (EVEN, SKEWED), (STRICT, LENIENT)))

    def margins_at(self, skew: float) -> Margins:
        return Margins(**{signal: self.tolerance_at(skew) * spread for signal, spread in LEAST_SPREADS.items()})

    def server_part(self, setup: ServerSetup) -> ServerPart:
        return AnomalyDetector(self, setup)


class _History(BaseModel):
    # It was there in the first round, so others are compared with it. The second names are those of older checkpoints.
    is_reference: bool = Field(validation_alias=AliasChoices("is_reference", "founder"))
    batches: int = 0
    flagged: bool = False
    recent: list[Signals] = []
    profile: Profile | None = None


class _State(BaseModel):
    clients: dict[str, _History] = Field({}, validation_alias=AliasChoices("clients", "seats"))
    first_round: bool = Field(True, validation_alias=AliasChoices("first_round", "founding"))


class AnomalyDetector(ServerPart):
    """It knows clients only by what they send and when they first sent it. None is ever compared with itself."""

    def __init__(self, settings: Guard, setup: ServerSetup) -> None:
        self._settings, self._setup = settings, setup
        self._recent_rows, self._state = RecentRows(setup.activation_shape, setup.seed), _State()

    def objections(self, batch: SentBatch) -> dict[str, str] | None:
        state, task = self._state, self._setup.task
        history = state.clients.setdefault(batch.client, _History(is_reference=state.first_round))
        peers = [each for each in state.clients.values() if each.recent and not each.flagged and each is not history]
        profile = Profile.of(batch.activations)
        signals = Signals(
            rows=len(batch.labels),
            errors=float((1 - task.agreement(task.predict(batch.outputs), batch.labels).float()).mean()),
            skew=int(batch.labels.bincount().max()) / len(batch.labels),
            repeats=self._recent_rows.add(batch.activations),
            drift=profile.drift_from([each.profile for each in peers if each.profile]),
        )
        history.batches += 1
        if history.is_reference:  # Even a suspect batch counts, or a change that all share would never be learned.
            window = max(MIN_WINDOW, REFERENCE_BATCHES // max(1, len(peers)))
            history.recent, history.profile = [*history.recent, signals][-window:], profile
        if not peers or (history.is_reference and history.batches <= WARM_UP):
            return None
        usual, settings = [each for peer in peers for each in peer.recent], self._settings
        skew = median(each.skew for each in usual) - 1 / self._setup.classes
        return dict(
            objections(signals, usual, self._setup.classes, settings.tolerance_at(skew), settings.margins_at(skew))
        )

    def exclude(self, client: str) -> None:
        self._state.clients[client].flagged = True

    def end_round(self) -> None:
        self._state.first_round = False

    def end_epoch(self) -> None:
        self._recent_rows.forget()  # Honest rows come round again.

    def state(self) -> Weights:
        return {"json": json_as_tensor(self._state.model_dump_json())}

    def load(self, state: Weights) -> None:
        self._state = _State.model_validate_json(state["json"].numpy().tobytes())

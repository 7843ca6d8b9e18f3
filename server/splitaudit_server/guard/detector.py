"""Each client's standing with the guard."""

import logging

import torch
from pydantic import BaseModel
from torch import Tensor

from splitaudit_core.defences.answers import Guard
from splitaudit_core.models.architecture import Architecture
from splitaudit_core.runtime.files import Weights
from splitaudit_server.guard.signals import Profile, RecentRows, Signals, objections
from splitaudit_server.records import Flag, GuardReport
from splitaudit_server.rpc.calls import Step

log = logging.getLogger(__name__)

WARM_UP = 3  # A founder's first batches only calibrate.
REFERENCE_BATCHES, MIN_WINDOW = 40, 4  # In all, and from each founder.


class _Standing(BaseModel):
    founder: bool  # It was there in the first round, so others are compared with it.
    batches: int = 0
    queries: int = 0
    strikes: float = 0
    reasons: dict[str, str] = {}
    flagged: bool = False
    recent: list[Signals] = []
    profile: Profile | None = None


class _State(BaseModel):
    seats: dict[str, _Standing] = {}
    founding: bool = True
    usual_size: float = 0  # The root mean square of the latest true answer.
    reports: dict[str, GuardReport] = {}  # By session.


class AnomalyDetector:
    """It knows clients only by what they send and when they first sent it. None is ever compared with itself."""

    def __init__(self, settings: Guard, architecture: Architecture, shape: tuple[int, ...], seed: int) -> None:
        self.settings, self._classes = settings, architecture.classes
        self._recent_rows, self._state = RecentRows(shape, seed), _State()

    def passes(self, session: str, seat: str, step: Step, logits: Tensor) -> bool:
        state = self._state
        standing = state.seats.setdefault(seat, _Standing(founder=state.founding))
        if standing.flagged:
            return False
        peers = [each for name, each in state.seats.items() if each.recent and not each.flagged and name != seat]
        profile = Profile.of(step.activations)
        signals = Signals(
            rows=len(step.labels),
            errors=float((logits.argmax(1).cpu() != step.labels).float().mean()),
            skew=int(step.labels.bincount().max()) / len(step.labels),
            repeats=self._recent_rows.add(step.activations),
            drift=profile.drift_from([each.profile for each in peers if each.profile]),
        )
        standing.batches += 1
        standing.queries += signals.rows
        if standing.founder:  # Even a suspect batch counts, or a change that all clients share would never be learned.
            window = max(MIN_WINDOW, REFERENCE_BATCHES // max(1, len(peers)))
            standing.recent, standing.profile = [*standing.recent, signals][-window:], profile
        if not peers or (standing.founder and standing.batches <= WARM_UP):
            return True
        usual = [batch for each in peers for batch in each.recent]
        reasons = dict(objections(signals, usual, self._classes, self.settings))
        self._judge(session, seat, reasons)
        return not reasons

    def _judge(self, session: str, seat: str, reasons: dict[str, str]) -> None:
        standing, report = self._state.seats[seat], self.report(session)
        report.screened[seat] = report.screened.get(seat, 0) + 1
        if not reasons:
            standing.strikes = max(0, standing.strikes - self.settings.forgiveness)
            standing.reasons = standing.reasons if standing.strikes else {}
            return
        report.suspect[seat] = report.suspect.get(seat, 0) + 1
        standing.strikes += 1
        standing.reasons |= reasons
        if standing.strikes >= self.settings.strikes:
            standing.flagged = True
            flag = Flag(client=seat, session=session, queries=standing.queries, reasons=list(standing.reasons.values()))
            report.flags.append(flag)
            log.warning("the guard flagged %s after %d queries: %s", seat, flag.queries, "; ".join(flag.reasons))

    def flagged(self, seat: str) -> bool:
        return seat in self._state.seats and self._state.seats[seat].flagged

    def report(self, session: str) -> GuardReport:
        return self._state.reports.setdefault(session, GuardReport())

    def note_answer(self, gradient: Tensor) -> None:
        self._state.usual_size = float(gradient.float().square().mean().sqrt())

    def decoy(self, activations: Tensor) -> Tensor:
        """Noise of the usual size, which owes nothing to the batch."""
        return self._state.usual_size * torch.randn_like(activations)

    def end_round(self) -> None:
        self._state.founding = False

    def end_epoch(self) -> None:
        self._recent_rows.forget()  # Honest images come round again.

    def state(self) -> Weights:
        """At the end of an epoch, as a checkpoint's section."""
        return {"json": torch.frombuffer(bytearray(self._state.model_dump_json().encode()), dtype=torch.uint8)}

    def load(self, state: Weights) -> None:
        self._state = _State.model_validate_json(state["json"].numpy().tobytes())

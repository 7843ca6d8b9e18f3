"""Answering one step through the server's defences."""

import torch
from grpc import StatusCode
from torch import Tensor

from splitaudit_core.defences import find
from splitaudit_core.defences.answers import Guard
from splitaudit_server.context import ServerContext
from splitaudit_server.guard.detector import AnomalyDetector
from splitaudit_server.rpc.calls import Refusal, Step
from splitaudit_server.rpc.client_state import ClientState, ejection
from splitaudit_server.training.layers import FrozenLayers, LearningLayers


class _Suspect(Refusal):
    """Like any refusal, it leaves the server's layers as they were."""


class StepHandler:
    def __init__(self, context: ServerContext, layers: FrozenLayers | LearningLayers, session: str) -> None:
        architecture = context.party.architecture
        self._layers, self._session, self._records = layers, session, context.records
        self._defences = [defence for defence in architecture.defences if defence.on_server]
        guard = find(Guard, self._defences)
        self.watch = (
            AnomalyDetector(guard, architecture, context.activation_shape, context.party.seed) if guard else None
        )

    def serve(self, seat: ClientState, step: Step) -> bool:
        """Answer the seat's waiting step, or refuse it and return False."""

        def screen(logits: Tensor) -> None:
            watch = self.watch
            if watch and not watch.passes(self._session, seat.name, step, logits) and watch.settings.action != "report":
                raise _Suspect(StatusCode.PERMISSION_DENIED, "")

        try:
            if overdraft := seat.overdraft(len(step.labels)):  # Colluders may have drawn on the pool while it waited.
                raise overdraft
            seat.answer(self._treat(self._layers.gradient(step, screen)))
        except _Suspect:
            return self._withhold(seat, step)
        except Refusal as refusal:
            seat.refuse(refusal)
            return False
        return True

    def distrusts(self, seat: ClientState) -> bool:
        """Whether the seat's uploads are to be ignored."""
        return self.watch is not None and self.watch.settings.action != "report" and self.watch.flagged(seat.name)

    def ejects(self, seat: ClientState) -> bool:
        return self.watch is not None and self.watch.settings.action == "eject" and self.watch.flagged(seat.name)

    def record(self) -> None:
        if self.watch:
            self._records.record_guard(self._session, self.watch.report(self._session))

    def _treat(self, gradient: Tensor) -> Tensor:
        if not self._defences:
            return gradient
        treated = gradient.float() * len(gradient)
        for defence in self._defences:
            treated = defence.answer(treated)
        treated = (treated / len(gradient)).to(gradient.dtype)
        if self.watch:
            self.watch.note_answer(treated)
        return treated

    def _withhold(self, seat: ClientState, step: Step) -> bool:
        assert self.watch is not None
        if self.ejects(seat):
            seat.ejected = True
            seat.refuse(ejection())
            return False
        flagged = self.watch.flagged(seat.name)
        seat.answer(self.watch.decoy(step.activations) if flagged else torch.zeros_like(step.activations))
        return True

"""Each client's strikes, and the flag that too many bring."""

import logging

import torch
from pydantic import AliasChoices, BaseModel, Field
from torch import Tensor

from splitaudit_core.defences.base import Screening
from splitaudit_core.defences.parts import SentBatch, ServerPart
from splitaudit_server.records import Flag, GuardReport

log = logging.getLogger(__name__)


class _Record(BaseModel):
    queries: int = 0
    strikes: float = 0
    reasons: dict[str, str] = {}
    flagged: bool = False


class StrikeState(BaseModel):
    clients: dict[str, _Record] = Field({}, validation_alias=AliasChoices("clients", "seats"))  # In older checkpoints.
    usual_size: float = 0  # The root mean square of the latest true answer.
    reports: dict[str, GuardReport] = {}  # By session.


class Strikes:
    def __init__(self, screening: Screening, detector: ServerPart, session: str) -> None:
        self.screening, self.state = screening, StrikeState()
        self._detector, self._session = detector, session

    @property
    def report(self) -> GuardReport:
        return self.state.reports.setdefault(self._session, GuardReport())

    def passes(self, batch: SentBatch) -> bool:
        record = self.state.clients.setdefault(batch.client, _Record())
        if record.flagged:
            return False
        record.queries += len(batch.labels)
        if (reasons := self._detector.objections(batch)) is not None:
            self._count(batch.client, reasons)
        return not reasons

    def flagged(self, client: str) -> bool:
        return client in self.state.clients and self.state.clients[client].flagged

    def note_answer(self, gradient: Tensor) -> None:
        self.state.usual_size = float(gradient.float().square().mean().sqrt())

    def noise(self, activations: Tensor, generator: torch.Generator) -> Tensor:
        """Of an answer's usual size. It owes nothing to the batch."""
        return self.state.usual_size * torch.randn(activations.shape, dtype=activations.dtype, generator=generator)

    def _count(self, client: str, reasons: dict[str, str]) -> None:
        record, report = self.state.clients[client], self.report
        report.screened[client] = report.screened.get(client, 0) + 1
        if not reasons:
            record.strikes = max(0, record.strikes - self.screening.forgiveness)
            record.reasons = record.reasons if record.strikes else {}
            return
        report.suspect[client] = report.suspect.get(client, 0) + 1
        record.strikes += 1
        record.reasons |= reasons
        if record.strikes >= self.screening.strikes:
            record.flagged = True
            self._detector.exclude(client)
            flag = Flag(
                client=client, session=self._session, queries=record.queries, reasons=[*record.reasons.values()]
            )
            report.flags.append(flag)
            log.warning("the guard flagged %s after %d queries: %s", client, flag.queries, "; ".join(flag.reasons))

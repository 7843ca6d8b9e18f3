"""Answering one step through the server's defences."""

import torch
from grpc import StatusCode
from torch import Tensor

from splitaudit_core.defences.parts import SentBatch, ServerSetup, load_states, states_of
from splitaudit_core.runtime.files import Weights, json_as_tensor
from splitaudit_core.runtime.seeds import drawing_from, generator_for
from splitaudit_server.context import ServerContext
from splitaudit_server.guard.strikes import Strikes, StrikeState
from splitaudit_server.rpc.calls import Refusal, Step
from splitaudit_server.rpc.client_state import ClientState, ejection
from splitaudit_server.training.layers import FrozenLayers, LearningLayers

STRIKES = "json"  # Their key in a saved state.


class _Suspect(Refusal):
    """Like any refusal, it leaves the server's layers as they were."""


class StepHandler:
    def __init__(self, context: ServerContext, layers: FrozenLayers | LearningLayers, session: str) -> None:
        architecture, seed = context.party.architecture, context.party.seed
        self._layers, self._session, self._context = layers, session, context
        setup = ServerSetup(architecture.classes, architecture.task, context.cut.packed_shape, seed)
        defences = [defence for defence in architecture.defences if defence.on_server]
        with drawing_from(generator_for(seed, "defences"), context.compute.device):
            self._parts = {defence.label: defence.server_part(setup) for defence in defences}
        detectors = (Strikes(each.screening, self._parts[each.label], session) for each in defences if each.screening)
        self._strikes = next(detectors, None)

    def serve(self, client: ClientState, step: Step, generator: torch.Generator) -> bool:
        """Answer the client's waiting step, or refuse it and return False."""

        def screen(outputs: Tensor) -> None:
            batch, strikes = SentBatch(client.name, step.activations, step.labels, outputs), self._strikes
            if strikes and not strikes.passes(batch) and strikes.screening.withholds:
                raise _Suspect(StatusCode.PERMISSION_DENIED, "")

        try:
            if overdraft := client.overdraft(len(step.labels)):  # Colluders may have drawn on the pool while it waited.
                raise overdraft
            with drawing_from(generator, self._context.compute.device):
                client.answer(self._defended(self._layers.gradient(step, screen)))
        except _Suspect:
            return self._withhold(client, step, generator)
        except Refusal as refusal:
            client.refuse(refusal)
            return False
        return True

    def distrusts(self, client: ClientState) -> bool:
        """Whether the client's uploads are to be ignored."""
        return self._strikes is not None and self._strikes.screening.withholds and self._strikes.flagged(client.name)

    def ejects(self, client: ClientState) -> bool:
        strikes = self._strikes
        return strikes is not None and strikes.screening.action == "eject" and strikes.flagged(client.name)

    def end_round(self) -> None:
        for part in self._parts.values():
            part.end_round()

    def end_epoch(self) -> None:
        for part in self._parts.values():
            part.end_epoch()

    def record(self) -> None:
        if self._strikes:
            self._context.records.record_guard(self._session, self._strikes.report)

    def state(self) -> Weights:
        strikes = {STRIKES: json_as_tensor(self._strikes.state.model_dump_json())} if self._strikes else {}
        return states_of(self._parts) | strikes

    def load(self, state: Weights) -> None:
        if self._strikes:
            self._strikes.state = StrikeState.model_validate_json(state[STRIKES].numpy().tobytes())
            state = {"guard/json": state[STRIKES]} | state  # Older checkpoints have one record for both.
        load_states(self._parts, state)

    def _defended(self, gradient: Tensor) -> Tensor:
        if not self._parts:
            return gradient
        defended = gradient.float() * len(gradient)
        for part in self._parts.values():
            defended = part.answer(defended)
        defended = (defended / len(gradient)).to(gradient.dtype)
        if self._strikes:
            self._strikes.note_answer(defended)
        return defended

    def _withhold(self, client: ClientState, step: Step, generator: torch.Generator) -> bool:
        assert self._strikes is not None
        if self.ejects(client):
            client.ejected = True
            client.refuse(ejection())
            return False
        flagged = self._strikes.flagged(client.name)
        client.answer(
            self._strikes.noise(step.activations, generator) if flagged else torch.zeros_like(step.activations)
        )
        return True

"""The client-side defences at work on a batch. A curious server runs them too, to train on what clients really send."""

from collections.abc import Callable, Sequence

from torch import Tensor

from splitaudit_core.defences.base import Defence
from splitaudit_core.defences.parts import ClientSetup, load_states, states_of
from splitaudit_core.runtime.files import Weights


class ClientDefences:
    def __init__(self, defences: Sequence[Defence], setup: ClientSetup) -> None:
        self._modality = setup.modality
        self._parts = {each.label: part for each in defences if each.on_client and (part := each.client_part(setup))}

    def warm_up(self, batch: Callable[[int], Tensor]) -> None:
        for part in self._parts.values():
            part.warm_up(batch)

    def protect(self, inputs: Tensor, activations: Tensor, step: int) -> tuple[Tensor, list[Tensor]]:
        """The activations to send, and the terms to add to the loss."""
        if not self._parts:
            return activations, []
        values, penalties = self._modality.to_values(inputs), []
        for part in self._parts.values():
            activations, penalty = part.protect(values, activations, step)
            penalties += [penalty] if penalty is not None and penalty.requires_grad else []
        return activations, penalties

    def state(self) -> Weights:
        return states_of(self._parts)

    def load(self, state: Weights) -> None:
        load_states(self._parts, state)

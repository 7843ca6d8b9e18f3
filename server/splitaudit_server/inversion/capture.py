"""Activations as the server received them, kept for inversion."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from splitaudit_core.parties import ServerParty
from splitaudit_core.runtime.files import Weights, read_tensors, snapshot, write_tensors
from splitaudit_server.records import ServerRecords
from splitaudit_server.rpc.calls import Step
from splitaudit_server.rpc.client_state import ClientState


class Capture:
    def __init__(self, party: ServerParty, epoch: int | None, half: Weights) -> None:
        """`epoch` is None for the finished victim. `half` is the one that the clients are about to use."""
        self._epoch, self._clients = epoch, party.clients
        self._wanted = max((each.images for each in party.inversions if each.epoch == epoch), default=0)
        self._tensors = {f"client/{name}": value for name, value in snapshot(half).items()} if self._wanted else {}

    def add(self, client: ClientState, step: Step) -> None:
        # After its first step a learning client has weights that the server has not seen.
        if self._wanted > 0 and client.name in self._clients and (self._epoch is None or step.step == 0):
            self._tensors[f"batch/{step.step}/{self._clients.index(client.name)}"] = step.activations
            self._wanted -= len(step.activations)

    def save(self, records: ServerRecords) -> None:
        if self._tensors:
            write_tensors(records.capture(self._epoch), self._tensors)


@dataclass(frozen=True)
class Captured:
    client: Weights
    batches: dict[tuple[int, int], Tensor]  # By step and client, in the order of their turns.

    @classmethod
    def read(cls, records: ServerRecords, epoch: int | None) -> Self:
        client, batches = {}, {}
        for key, value in read_tensors(records.capture(epoch)).items():
            kind, _, name = key.partition("/")
            if kind == "client":
                client[name] = value
            else:
                step, position = map(int, name.split("/"))
                batches[step, position] = value
        return cls(client, dict(sorted(batches.items())))

    def first(self, rows: int) -> dict[tuple[int, int], Tensor]:
        """Whole batches, until they hold this many rows."""
        chosen = {}
        for place, batch in self.batches.items():
            if rows > 0:
                chosen[place], rows = batch, rows - len(batch)
        return chosen

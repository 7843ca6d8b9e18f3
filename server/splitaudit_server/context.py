"""What every session of one server shares."""

from dataclasses import dataclass
from pathlib import Path

from splitaudit_core.models.architecture import build_split
from splitaudit_core.models.cutting.split import SplitModel
from splitaudit_core.parties import ServerParty
from splitaudit_core.runtime.compute import Compute
from splitaudit_core.runtime.files import Weights
from splitaudit_core.runtime.metrics import MetricsLogger
from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_core.wire.codec import encode_extras, encode_weights
from splitaudit_core.wire.named_tensors import CutFormat
from splitaudit_server.records import ServerRecords
from splitaudit_server.rpc.calls import Join
from splitaudit_server.rpc.client_state import ClientState, ClientWeights, Turn
from splitaudit_server.rpc.request_queue import RequestQueue


@dataclass(frozen=True)
class ServerContext:
    folder: Path
    party: ServerParty
    compute: Compute
    metrics: MetricsLogger
    records: ServerRecords
    queue: RequestQueue
    cut: CutFormat

    def model(self, weights: Weights) -> SplitModel:
        model = build_split(self.party.architecture, self.folder, self.compute)
        model.whole.load_state_dict(weights)
        return model

    def admit(self, client: ClientState, name: str, turn: Turn, weights: ClientWeights) -> None:
        """Answer a waiting Join."""
        if isinstance(join := client.request, Join) and join.device:
            self.records.record_device(client.name, join.device)
        client.queries, client.ejected = 0, False
        session = pb.Session(
            name=name,
            server_layers=self.party.architecture.server_layers,
            activation_shape=self.cut.shape,
            extras=encode_extras(self.cut),
            classes=self.party.architecture.classes,
            max_rows=turn.max_rows,
            queries=client.budget,
            schedule=turn.schedule,
        )
        client.answer(pb.JoinReply(session=session))
        client.turn = turn
        client.offer(weights)


def client_weights(model: SplitModel, epoch: int) -> ClientWeights:
    reply = pb.FetchReply()
    encode_weights(model.client.state_dict(), reply.client_weights)
    return ClientWeights(epoch, reply.SerializeToString())

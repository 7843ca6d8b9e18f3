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
from splitaudit_core.wire.codec import encode_weights
from splitaudit_server.records import ServerRecords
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
    activation_shape: tuple[int, ...]

    def model(self, weights: Weights) -> SplitModel:
        model = build_split(self.party.architecture, self.folder, self.compute)
        model.whole.load_state_dict(weights)
        return model

    def admit(self, seat: ClientState, name: str, turn: Turn, weights: ClientWeights) -> None:
        """Answer a waiting Join."""
        seat.queries, seat.ejected = 0, False
        session = pb.Session(
            name=name,
            server_layers=self.party.architecture.server_layers,
            activation_shape=self.activation_shape,
            classes=self.party.architecture.classes,
            max_rows=turn.max_rows,
            queries=seat.budget,
            schedule=turn.schedule,
        )
        seat.answer(pb.JoinReply(session=session))
        seat.turn = turn
        seat.offer(weights)


def client_weights(model: SplitModel, epoch: int) -> ClientWeights:
    reply = pb.FetchReply()
    encode_weights(model.client.state_dict(), reply.client_weights)
    return ClientWeights(epoch, reply.SerializeToString())

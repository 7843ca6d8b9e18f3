"""Honest clients use the finished victim, frozen. That calibrates the guard, and gives activations to invert."""

from splitaudit_core.runtime.files import Weights, write_tensors
from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_server.context import ServerContext
from splitaudit_server.inversion.capture import Capture
from splitaudit_server.rpc.client_state import ClientState, ClientWeights, Turn
from splitaudit_server.training.layers import FrozenLayers
from splitaudit_server.training.participants import Participants
from splitaudit_server.training.rounds import serve_round, take_upload
from splitaudit_server.training.step import StepHandler

OBSERVATION = "observation"


def observe(context: ServerContext, layers: FrozenLayers, offer: ClientWeights, half: Weights) -> None:
    party, handler = context.party, StepHandler(context, layers, OBSERVATION)
    participants = Participants(context, (), party.observed_clients)
    schedule = pb.Schedule(epochs=1, steps_per_epoch=party.observed_steps, frozen=True)

    def admit(client: ClientState) -> None:
        context.admit(client, OBSERVATION, Turn(party.training.batch_size, schedule), offer)

    participants.assemble(admit)
    capture = Capture(party, None, half)
    for step in context.metrics.track("observing honest clients", party.observed_steps):
        serve_round(participants, handler, (party.seed, OBSERVATION, step), capture.add)
    for client in participants.clients:
        take_upload(participants, client, 0, lambda weights: None)
    capture.save(context.records)
    handler.record()
    write_tensors(context.records.calibration, handler.state())

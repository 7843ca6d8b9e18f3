"""Honest clients use the finished victim, frozen. That calibrates the guard, and gives activations to invert."""

from splitaudit_core.files import Weights, write_tensors
from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_server.desk import Desk
from splitaudit_server.inverting.capture import Capture
from splitaudit_server.layers import FrozenLayers
from splitaudit_server.roster import Roster
from splitaudit_server.rounds import serve_round, take_upload
from splitaudit_server.seats import ClientWeights, Seat, Turn
from splitaudit_server.venue import Venue

OBSERVATION = "observation"


def observe(venue: Venue, layers: FrozenLayers, offer: ClientWeights, client: Weights) -> None:
    party, roster, desk = venue.party, Roster(venue, ()), Desk(venue, layers, OBSERVATION)
    schedule = pb.Schedule(epochs=1, steps_per_epoch=party.observed_steps, frozen=True)

    def admit(seat: Seat) -> None:
        venue.admit(seat, OBSERVATION, Turn(party.training.batch_size, schedule), offer)

    roster.assemble(admit)
    capture = Capture(party, None, client)
    for step in venue.journal.track("observing honest clients", party.observed_steps):
        serve_round(roster, desk, (party.seed, OBSERVATION, step), capture.add)
    for seat in roster.seats:
        take_upload(roster, seat, 0, lambda weights: None)
    capture.save(venue.records)
    desk.record()
    write_tensors(venue.records.calibration, desk.watch.state() if desk.watch else {})

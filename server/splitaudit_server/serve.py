"""The server's process."""

import logging
from collections.abc import Iterator
from pathlib import Path

from splitaudit_core.engine import start_engine
from splitaudit_core.files import write_bytes
from splitaudit_core.journal import Journal
from splitaudit_core.models.architecture import build_split
from splitaudit_core.parties import ServerParty, occupy
from splitaudit_server.inverting.curious import invert_pending
from splitaudit_server.programme import Programme
from splitaudit_server.records import STOPPED, ServerRecords
from splitaudit_server.seats import COMPLETED, Allowance, Seat
from splitaudit_server.service import Service, listening
from splitaudit_server.switchboard import Switchboard
from splitaudit_server.validation import Validator
from splitaudit_server.venue import Venue

log = logging.getLogger(__name__)


def serve(folder: Path, address: str, *, insecure: bool = False, threads: int | None = None) -> None:
    """Run the server of a prepared folder, from its last checkpoint, until every party is done."""
    party = ServerParty.read(folder)
    records = ServerRecords(folder)
    with occupy(folder), start_engine(party.compute, threads=threads) as engine:
        for attack in party.attacks:
            records.dropped(attack.id).unlink(missing_ok=True)
        layout = build_split(party.architecture, folder)
        shape = layout.activation_shape(party.architecture.images.shape)
        board = Switchboard(_seats(party, records))
        service = Service(party, Validator(shape, party.architecture.classes, layout.client.state_dict()), board.submit)
        venue = Venue(folder, party, engine, Journal(folder), records, board, shape)
        with listening(service, folder, party, address, insecure=insecure) as bound:
            log.info("listening on %s; the server's layers start at %s", bound, layout.server.members[0])
            write_bytes(records.address, bound.encode())
            try:
                Programme(venue).run()
            finally:
                records.address.unlink(missing_ok=True)
                board.close(STOPPED)
        invert_pending(venue)


def _seats(party: ServerParty, records: ServerRecords) -> Iterator[Seat]:
    may_rejoin = party.network.min_clients is not None
    yield from (Seat(name, cap=party.query_budget, may_rejoin=may_rejoin) for name in party.clients)
    for attack in party.attacks:
        done, pool = COMPLETED if records.queries(attack.id) is not None else None, Allowance(attack.queries)
        yield from (Seat(name, pool=pool, cap=party.query_budget, left=done) for name in attack.seats)

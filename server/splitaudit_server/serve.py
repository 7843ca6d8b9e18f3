"""The server's process."""

import logging
from collections.abc import Iterator
from pathlib import Path

from splitaudit_core.models.architecture import build_split
from splitaudit_core.parties import ServerParty, lock_folder
from splitaudit_core.runtime.compute import start_compute
from splitaudit_core.runtime.devices import describe
from splitaudit_core.runtime.files import write_bytes
from splitaudit_core.runtime.metrics import MetricsLogger
from splitaudit_server.context import ServerContext
from splitaudit_server.inversion.run import invert_pending
from splitaudit_server.records import STOPPED, ServerRecords
from splitaudit_server.rpc.client_state import COMPLETED, ClientState, QueryPool
from splitaudit_server.rpc.request_queue import RequestQueue
from splitaudit_server.rpc.service import Service, listening
from splitaudit_server.rpc.validation import Validator
from splitaudit_server.training.loop import ServerLoop

log = logging.getLogger(__name__)


def serve(folder: Path, address: str, *, insecure: bool = False, threads: int | None = None) -> None:
    """Run the server of a prepared folder, from its last checkpoint, until every party is done."""
    party = ServerParty.read(folder)
    records = ServerRecords(folder)
    with lock_folder(folder), start_compute(party.compute, threads=threads) as compute:
        records.record_device("server", describe(compute.device))
        for attack in party.attacks:
            records.dropped(attack.id).unlink(missing_ok=True)
        layout = build_split(party.architecture, folder)
        cut = layout.cut_format(party.architecture.modality.shape)
        queue = RequestQueue(_enrolled(party, records))
        service = Service(party, Validator(cut, party.architecture.task, layout.client.state_dict()), queue.submit)
        context = ServerContext(folder, party, compute, MetricsLogger(folder), records, queue, cut)
        with listening(service, folder, party, address, insecure=insecure) as bound:
            log.info("listening on %s; the server's layers start at %s", bound, layout.server.members[0])
            write_bytes(records.address, bound.encode())
            try:
                ServerLoop(context).run()
            finally:
                records.address.unlink(missing_ok=True)
                queue.close(STOPPED)
        invert_pending(context)


def _enrolled(party: ServerParty, records: ServerRecords) -> Iterator[ClientState]:
    may_rejoin = party.network.min_clients is not None
    yield from (ClientState(name, cap=party.query_budget, may_rejoin=may_rejoin) for name in party.clients)
    for attack in party.attacks:
        done, pool = COMPLETED if records.queries(attack.id) is not None else None, QueryPool(attack.queries)
        yield from (ClientState(name, pool=pool, cap=party.query_budget, left=done) for name in attack.clients)

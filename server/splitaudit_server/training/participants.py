"""Who takes part in a training session, and what becomes of a client that holds it up."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence

from splitaudit_core.errors import RunError
from splitaudit_server.context import ServerContext
from splitaudit_server.rpc.calls import Join, Request
from splitaudit_server.rpc.client_state import GAVE_UP, ClientState

log = logging.getLogger(__name__)


class Participants:
    def __init__(self, context: ServerContext, attackers: Sequence[ClientState], honest: int | None = None) -> None:
        """With only the first `honest` of the honest clients, if that is given."""
        self._context, self._queue, self._network = context, context.queue, context.party.network
        self._attackers = {client.name for client in attackers}
        self.clients = [*(context.queue.clients[name] for name in context.party.clients[:honest]), *attackers]
        self.absent: set[str] = set()  # Honest clients that the run is going on without.
        self._silent = f"was silent for {self._network.deadline:g} s (network.deadline)"

    def assemble(self, admit: Callable[[ClientState], None]) -> None:
        """Admit every client as it joins. Parties start in any order, so the deadline runs from the last arrival."""
        missing = {client.name: client for client in self.clients}
        while missing:
            self._context.metrics.progress("waiting for clients", len(self.clients) - len(missing), len(self.clients))
            begun = any(client.last_heard for client in self.clients)
            if (client := self._queue.wait_for(missing.values(), self._network.deadline if begun else None)) is None:
                break
            del missing[client.name]
            if client.left:
                self._drop(client, "left the run")
            else:
                admit(client)
        for client in missing.values():
            self._drop(client, self._silent)

    def readmit(self, admit: Callable[[ClientState], None]) -> None:
        self._queue.deliver()
        for client in self.clients:
            if client.name in self.absent and isinstance(client.request, Join):
                log.info("%s has rejoined", client.name)
                self.absent.remove(client.name)
                admit(client)

    def attempts(self, client: ClientState) -> Iterator[Request]:
        """The client's request for one turn, and another after each that is refused, all within one deadline."""
        expiry = time.monotonic() + self._network.deadline
        while client.turn:
            if (remaining := expiry - time.monotonic()) <= 0 or not self._queue.wait_for([client], remaining):
                self._drop(client, self._silent)
            elif (request := client.request) is None:
                self._drop(client, "left the run")
            elif isinstance(request, Join):
                self._drop(client, "started again")
            else:
                yield request

    def _drop(self, client: ClientState, problem: str) -> None:
        client.end_session()
        if client.name in self._attackers:
            log.warning("%s %s, and was dropped", client.name, problem)
            client.leave(GAVE_UP)
            return
        self.absent.add(client.name)
        remaining, minimum = len(self._context.party.clients) - len(self.absent), self._network.min_clients
        if minimum is None:
            raise RunError(f"{client.name} {problem}")
        if remaining < minimum:
            raise RunError(
                f"{client.name} {problem}, which leaves {remaining} clients, and network.min_clients is {minimum}"
            )
        log.warning("%s %s: going on with %d clients", client.name, problem, remaining)

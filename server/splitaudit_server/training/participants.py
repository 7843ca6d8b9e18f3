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
    def __init__(self, context: ServerContext, attackers: Sequence[ClientState]) -> None:
        self._context, self._queue, self._network = context, context.queue, context.party.network
        self._attackers = {seat.name for seat in attackers}
        self.seats = [*(context.queue.seats[client] for client in context.party.clients), *attackers]
        self.absent: set[str] = set()  # Honest clients that the run is going on without.
        self._silent = f"was silent for {self._network.deadline:g} s (network.deadline)"

    def assemble(self, admit: Callable[[ClientState], None]) -> None:
        """Admit every seat as it joins. Parties start in any order, so the deadline runs from the latest to arrive."""
        missing = {seat.name: seat for seat in self.seats}
        while missing:
            self._context.metrics.progress("waiting for clients", len(self.seats) - len(missing), len(self.seats))
            begun = any(seat.last_heard for seat in self.seats)
            if (seat := self._queue.wait_for(missing.values(), self._network.deadline if begun else None)) is None:
                break
            del missing[seat.name]
            if seat.left:
                self._drop(seat, "left the run")
            else:
                admit(seat)
        for seat in missing.values():
            self._drop(seat, self._silent)

    def readmit(self, admit: Callable[[ClientState], None]) -> None:
        self._queue.deliver()
        for seat in self.seats:
            if seat.name in self.absent and isinstance(seat.request, Join):
                log.info("%s has rejoined", seat.name)
                self.absent.remove(seat.name)
                admit(seat)

    def attempts(self, seat: ClientState) -> Iterator[Request]:
        """The seat's request for one turn, and another after each that is refused, all within one deadline."""
        expiry = time.monotonic() + self._network.deadline
        while seat.turn:
            if (remaining := expiry - time.monotonic()) <= 0 or not self._queue.wait_for([seat], remaining):
                self._drop(seat, self._silent)
            elif (request := seat.request) is None:
                self._drop(seat, "left the run")
            elif isinstance(request, Join):
                self._drop(seat, "started again")
            else:
                yield request

    def _drop(self, seat: ClientState, problem: str) -> None:
        seat.unseat()
        if seat.name in self._attackers:
            log.warning("%s %s, and was dropped", seat.name, problem)
            seat.leave(GAVE_UP)
            return
        self.absent.add(seat.name)
        remaining, minimum = len(self._context.party.clients) - len(self.absent), self._network.min_clients
        if minimum is None:
            raise RunError(f"{seat.name} {problem}")
        if remaining < minimum:
            raise RunError(
                f"{seat.name} {problem}, which leaves {remaining} clients, and network.min_clients is {minimum}"
            )
        log.warning("%s %s: going on with %d clients", seat.name, problem, remaining)

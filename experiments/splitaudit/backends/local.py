"""Running a prepared folder's parties as processes on this machine."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from splitaudit.backends.processes import Child, Children
from splitaudit.runs.deadline import check_time
from splitaudit.runs.folder import RunFolder, RunPlan
from splitaudit_attacker.malicious import record_failure
from splitaudit_client.connection import Connection
from splitaudit_core.errors import RunError
from splitaudit_core.parties import AttackerParty, ClientParty
from splitaudit_core.runtime.devices import client_processes
from splitaudit_core.runtime.memory import release_freed_memory
from splitaudit_core.settings import NetworkSettings
from splitaudit_core.wire.credentials import trusted_certificate
from splitaudit_server.records import STOPPED

POLL_INTERVAL = 0.05
SETTLING_TIME = 0.5
EXIT_GRACE = 10.0


def launch(run: RunFolder, plan: RunPlan) -> None:
    """Do whatever the run has left to do."""
    attacks, needs_clients = run.pending_attacks(plan), run.needs_clients(plan)
    if not run.needs_server(plan):
        return
    release_freed_memory()
    with Children() as children:
        supervisor = Supervisor(run, children)
        if not supervisor.start_server():
            return supervisor.wait_for_server()
        if needs_clients:
            clients = plan.config.training.clients
            for group in run.client_groups(clients, client_processes(plan.config.compute, clients)):
                if any(ClientParty.read(folder).takes_part for folder in group):
                    supervisor.start_clients(group, essential=plan.config.network.min_clients is None)
        # One at a time, so that each has the same threads, and so the same result, whatever else is in the list.
        for attack in attacks:
            supervisor.run_attack(attack.id)
        supervisor.wait_for_server()


class Supervisor:
    def __init__(self, run: RunFolder, children: Children, address: str = "") -> None:
        self._run, self._children, self._address = run, children, address
        self._essential: list[Child] = []
        self._dispensable: dict[Child, Sequence[Path]] = {}
        self._lost: list[Child] = []

    def start_server(self) -> bool:
        """False if it found nobody left to serve."""
        records = self._run.records
        records.address.unlink(missing_ok=True)
        self._essential.append(server := self._start("server", "server", self._run.server, "--listen", "127.0.0.1:0"))
        self._wait_until(lambda: records.address.exists() or server.status is not None)
        with suppress(FileNotFoundError):
            self._address = records.address.read_text(encoding="utf-8")
        return bool(self._address)

    def start_clients(self, folders: Sequence[Path], *, essential: bool) -> None:
        name = folders[0].name if len(folders) == 1 else f"{folders[0].name}-and-{len(folders) - 1}-more"
        child = self._start(name, "client", *folders, "--server", self._address)
        if essential:
            self._essential.append(child)
        else:
            self._dispensable[child] = folders

    def run_attack(self, attack_id: str) -> None:
        folder, dropped = self._run.attacker(attack_id), self._run.records.dropped(attack_id)
        attacker = self._start(folder.name, "attack", folder, "--server", self._address)
        self._wait_until(lambda: attacker.status is not None or dropped.exists())
        expiry = time.monotonic() + EXIT_GRACE  # One that gave up by itself has an error to tell.
        self._wait_until(lambda: attacker.status is not None or time.monotonic() > expiry)
        if attacker.status is None:
            attacker.stop()
            record_failure(folder, f"{folder.name} missed network.deadline, and was dropped")
        elif attacker.status:
            party = AttackerParty.read(folder)
            self._give_up(folder, party.tokens, party.network)
            record_failure(folder, attacker.failure())

    def wait_for_server(self) -> None:
        self._wait_until(lambda: self._essential[0].status == 0)

    def _start(self, name: str, *arguments: object) -> Child:
        self._children.append(child := Child(name, arguments, self._run.log(name)))
        return child

    def _give_up(self, folder: Path, tokens: Sequence[str], network: NetworkSettings) -> None:
        """A process that was killed could not give up its clients, and the server would wait out the deadline."""
        for token in tokens:
            with Connection(self._address, token, trusted_certificate(folder), network) as connection:
                connection.give_up()

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not (met := condition()) or self._failed():
            if self._failed():
                time.sleep(SETTLING_TIME)  # One failure brings down others, and the cause may be the last to exit.
                reasons = [child.failure() for child in (*self._failed(), *self._lost)]
                causes = [reason for reason in reasons if STOPPED not in reason] or reasons
                raise RunError("\n".join(causes[:3]))
            for child in [child for child in self._dispensable if child.status]:
                self._lost.append(child)
                for folder in self._dispensable.pop(child):
                    party = ClientParty.read(folder)
                    self._give_up(folder, [party.token], party.network)
            if not met:
                check_time()
                time.sleep(POLL_INTERVAL)

    def _failed(self) -> list[Child]:
        return [child for child in self._essential if child.status]

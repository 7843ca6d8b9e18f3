"""Running a prepared folder's parties as processes on this machine."""

import time
from collections.abc import Callable
from contextlib import suppress

from splitaudit.processes import Child, Children
from splitaudit.runs import RunFolder, RunPlan
from splitaudit_client.connection import Connection
from splitaudit_core.errors import RunError
from splitaudit_core.parties import AttackerParty
from splitaudit_server.records import STOPPED

POLL_INTERVAL = 0.05
SETTLING_TIME = 0.5


def launch(run: RunFolder, plan: RunPlan) -> dict[str, str]:
    """Do whatever the run has left to do. Returns why attacks failed, by id."""
    attacks = [attack for attack in plan.attacks if run.records.queries(attack.id) is None]
    trained = run.records.victim.exists()
    if trained and not attacks:
        return {}
    with Children() as children:
        supervisor = _Supervisor(run, children)
        if not supervisor.start_server():
            return {}
        if plan.trains and (not trained or any(attack.start_epoch is not None for attack in attacks)):
            supervisor.start_clients(plan.config.training.clients, plan.config.compute.clients_per_process)
        # One at a time, so that each has the same threads, and so the same result, whatever else is in the list.
        failures = {attack.id: failure for attack in attacks if (failure := supervisor.run_attack(attack.id))}
        supervisor.wait_for_server()
    return failures


class _Supervisor:
    def __init__(self, run: RunFolder, children: Children) -> None:
        self._run, self._children = run, children
        self._essential: list[Child] = []
        self._address = ""

    def start_server(self) -> bool:
        """False if it found nothing left to serve, and has exited."""
        records = self._run.records
        records.address.unlink(missing_ok=True)
        self._essential.append(server := self._start("server", "server", self._run.server, "--listen", "127.0.0.1:0"))
        self._wait_until(lambda: records.address.exists() or server.status is not None)
        with suppress(FileNotFoundError):
            self._address = records.address.read_text(encoding="utf-8")
        return bool(self._address)

    def start_clients(self, clients: int, per_process: int) -> None:
        folders = [self._run.client(index) for index in range(clients)]
        for group in (folders[start : start + per_process] for start in range(0, clients, per_process)):
            name = group[0].name if len(group) == 1 else f"{group[0].name}-to-{group[-1].name}"
            self._essential.append(self._start(name, "client", *group, "--server", self._address))

    def run_attack(self, attack_id: str) -> str | None:
        folder = self._run.attacker(attack_id)
        attacker = self._start(folder.name, "attack", folder, "--server", self._address)
        self._wait_until(lambda: attacker.status is not None)
        if attacker.status == 0:
            return None
        # One that was killed could not give up its seats, and the server would wait for it.
        party = AttackerParty.read(folder)
        for token in party.tokens:
            with Connection(self._address, token, party.network) as connection:
                connection.give_up()
        return attacker.failure()

    def wait_for_server(self) -> None:
        self._wait_until(lambda: self._essential[0].status == 0)

    def _start(self, name: str, *arguments: object) -> Child:
        self._children.append(child := Child(name, arguments, self._run.log(name)))
        return child

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not (met := condition()) or self._failed():
            if self._failed():
                time.sleep(SETTLING_TIME)  # One failure brings down others, and the cause may be the last to exit.
                reasons = [child.failure() for child in self._failed()]
                causes = [reason for reason in reasons if STOPPED not in reason] or reasons
                raise RunError("\n".join(causes[:3]))
            if not met:
                time.sleep(POLL_INTERVAL)

    def _failed(self) -> list[Child]:
        return [child for child in self._essential if child.status]

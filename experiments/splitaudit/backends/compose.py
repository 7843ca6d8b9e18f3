"""The parts that docker-compose.yml gives its containers.

`prepare` writes a run on the host, and lends each kind of party a copy of its folders on a volume that only that kind
mounts. The scorer takes them back. Until the run is complete, the next `up` continues it from the volumes.
"""

import logging
import os
import shutil
from collections.abc import Mapping
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from splitaudit import api
from splitaudit.backends.local import Supervisor
from splitaudit.backends.processes import Children
from splitaudit.config.loading import ConfigTables
from splitaudit.config.schema import Config
from splitaudit.evaluation.results import Results
from splitaudit.runs.folder import RunFolder, RunPlan
from splitaudit.runs.prepare import prepare_run
from splitaudit.runs.reopen import reopen_run
from splitaudit_core.errors import InputError
from splitaudit_core.runtime.files import write_bytes
from splitaudit_core.wire.credentials import CERTIFICATE

log = logging.getLogger(__name__)

# Two variables let the parts be played outside containers: where the volumes are, and where the server is.
MOUNTS = Path(os.environ.get("SPLITAUDIT_MOUNTS", "/"))
ADDRESS = os.environ.get("SPLITAUDIT_SERVER", "server:50051")

DATA, RESULTS = MOUNTS / "data", MOUNTS / "results"
SERVER, CLIENTS, ATTACKERS = (RunFolder(MOUNTS / "parties" / kind) for kind in ("server", "clients", "attackers"))
LENT_RUN = SERVER.root / "lent-run"
ASSIGNMENTS = "assignments"  # On a volume: the folders for each container or process, a line each.


def play(role: str) -> tuple[Results, Path, Path] | None:
    """The scorer returns its results, their folder, and that folder's path on the host."""
    match role:
        case "prepare":
            _prepare()
        case "client":
            _train()
        case "attacker":
            _attack()
        case "scorer":
            return _score()
        case _:
            raise InputError(f"no container has the role {role!r}")
    return None


def chosen_config(choices: Mapping[str, str], data: Path) -> Config:
    """The config that the variables CONFIG, CLIENTS and ATTACK describe."""
    overrides = [f"training.clients={clients}"] if (clients := choices.get("CLIENTS")) else []
    tables = ConfigTables.read(data / name if (name := choices.get("CONFIG")) else api.DEMO_CONFIG, overrides)
    if wanted := choices.get("ATTACK"):
        listed = [attack.id for attack in tables.config().attack]
        entries = dict(zip(listed, tables.values.get("attack", []), strict=False))  # Adapted attacks come last.
        tables.values["attack"] = [entries.get(each, {"name": each}) for each in wanted.replace(",", " ").split()]
    return tables.config()


def _prepare() -> None:
    if not os.access(RESULTS, os.W_OK):
        raise InputError(f"user {os.getuid()} cannot write to the RESULTS folder: set RUN_AS to its owner's UID:GID")
    config = chosen_config(os.environ, DATA)
    if LENT_RUN.exists():
        run = _lent_run()
        try:
            RunPlan.read(run.root)
            _take_back(run)
            plan = reopen_run(config, run.root)
        except InputError as error:
            raise InputError(f"{error}\nTo leave that unfinished run, use: docker compose down --volumes") from None
    else:
        run = RunFolder(next(path for number in count(1) if not (path := RESULTS / f"run-{number}").exists()))
        plan = prepare_run(config, run.root)
    log.info("the run is %s in the RESULTS folder", run.root.name)
    _lend(run, plan)


def _lend(run: RunFolder, plan: RunPlan) -> None:
    containers = int(os.environ["CLIENT_CONTAINERS"])
    groups = run.client_groups(plan.config.training.clients, containers) if run.needs_clients(plan) else []
    attackers = [[run.attacker(attack.id)] for attack in run.pending_attacks(plan)]
    for volume, assignments in ((SERVER, [[run.server]]), (CLIENTS, groups), (ATTACKERS, attackers)):
        (volume.root / ASSIGNMENTS).unlink(missing_ok=True)  # Nothing is taken back from a volume that has none.
        for folder in volume.root.glob("*/"):
            shutil.rmtree(folder)
        for folder in (folder for line in assignments for folder in line):
            shutil.copytree(folder, volume.root / folder.name)
        write_bytes(
            volume.root / ASSIGNMENTS, "\n".join(" ".join(each.name for each in line) for line in assignments).encode()
        )
        shutil.copy(run.server / CERTIFICATE, volume.root)  # For the health checks.
    write_bytes(LENT_RUN, run.root.name.encode())


def _take_back(run: RunFolder) -> None:
    for volume in (SERVER, CLIENTS, ATTACKERS):
        if (volume.root / ASSIGNMENTS).exists():
            for folder in volume.root.glob("*/"):
                shutil.copytree(folder, run.root / folder.name, dirs_exist_ok=True)


def _train() -> None:
    """Replicas cannot tell which they are, so each takes the first line of the assignments that no other holds."""
    for number, folders in enumerate(_assignments(CLIENTS)):
        try:
            claim = FileLock(CLIENTS.root / f"claim-{number}").acquire(blocking=False)
        except Timeout:
            continue
        with claim:
            return api.client(*folders, server=ADDRESS)
    log.info("this run has no work for another client")


def _attack() -> None:
    """A failed attack is the scorer's to report, so that the others still run."""
    with Children() as children:
        supervisor = Supervisor(ATTACKERS, children, ADDRESS)
        for (folder,) in _assignments(ATTACKERS):
            log.info("starting %s", folder.name)
            supervisor.run_attack(folder.name.removeprefix("attacker-"))


def _score() -> tuple[Results, Path, Path]:
    _take_back(run := _lent_run())
    results = api.score(run.root)
    if results.complete:
        LENT_RUN.unlink()
    return results, run.root, Path(os.environ["RESULTS"], run.root.name)


def _lent_run() -> RunFolder:
    return RunFolder(RESULTS / LENT_RUN.read_text(encoding="utf-8"))


def _assignments(volume: RunFolder) -> list[list[Path]]:
    lines = (volume.root / ASSIGNMENTS).read_text(encoding="utf-8").splitlines()
    return [[volume.root / name for name in line.split()] for line in lines]

"""The ServerApp serves a prepared folder, tells every node where, and scores the run."""

import time
from concurrent.futures import Future, wait
from pathlib import Path
from threading import Thread

from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.serverapp import Grid, ServerApp

import splitaudit
from splitaudit.runs.folder import RunFolder, RunPlan
from splitaudit_attacker.malicious import attack_failure
from splitaudit_core.parties import SURROGATE

POLL_INTERVAL = 0.5

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    settings = context.run_config
    if not settings["folder"]:
        raise splitaudit.InputError("give the run's folder: --run-config 'folder=\"DIR\"'")
    run = RunFolder(Path(str(settings["folder"])))
    plan = RunPlan.read(run.root)
    if run.needs_server(plan):
        nodes = _wait_for_nodes(grid, int(settings["nodes"]), plan.config.network.deadline)
        pending = [run.attacker(attack.id).name for attack in run.pending_attacks(plan)]
        needs_clients = run.needs_clients(plan)
        server, address = _start_server(run, str(settings["listen"]))
        if settings["host"]:
            address = f"{settings['host']}:{address.rpartition(':')[2]}"
        work = ConfigRecord({"server": address, "pending": ",".join(pending), "needs_clients": needs_clients})
        content = RecordDict({"run": work})
        messages = grid.push_messages([Message(content, node, MessageType.TRAIN) for node in nodes])
        _supervise(grid, set(messages), server, set(pending))
    folders = [run.attacker(attack.id) for attack in plan.attacks]
    if all((folder / SURROGATE).exists() or attack_failure(folder) for folder in folders):
        splitaudit.score(run.root, progress=False)
        print(f"Report: {run.root / 'report.html'}")
    else:
        print(f"Copy the attackers' folders back, then run: splitaudit score {run.root}")


def _supervise(grid: Grid, unanswered: set[str], server: Future[None], attackers: set[str]) -> None:
    while not wait([server], POLL_INTERVAL).done:
        for reply in grid.pull_messages(unanswered) if unanswered else ():
            if reply.has_error():
                raise splitaudit.RunError(f"node {reply.metadata.src_node_id} failed: {reply.error.reason}")
            unanswered.remove(reply.metadata.reply_to_message_id)
            attackers -= set(str(reply.content["run"]["played"]).split(","))
        if attackers and not unanswered:
            raise splitaudit.RunError(f"no node has the folder {min(attackers)}")
    server.result()


def _wait_for_nodes(grid: Grid, count: int, deadline: float) -> list[int]:
    expiry = time.monotonic() + deadline
    while len(nodes := list(grid.get_node_ids())) < count:
        if time.monotonic() > expiry:
            raise splitaudit.RunError(f"only {len(nodes)} of {count} SuperNodes came within network.deadline")
        time.sleep(POLL_INTERVAL)
    return nodes


def _start_server(run: RunFolder, listen: str) -> tuple[Future[None], str]:
    """In a daemon thread, so that a node's failure can end the app."""
    server: Future[None] = Future()

    def serve() -> None:
        try:
            splitaudit.server(run.server, listen=listen, progress=False)
            server.set_result(None)
        except Exception as error:
            server.set_exception(error)

    run.records.address.unlink(missing_ok=True)
    Thread(target=serve, daemon=True).start()
    while not run.records.address.exists():
        if server.done():
            raise server.exception() or splitaudit.RunError("the server had nobody left to serve")
        time.sleep(0.05)
    return server, run.records.address.read_text(encoding="utf-8")

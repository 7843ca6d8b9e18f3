"""What each client costs the server, by the server process's own processor time and memory."""

import time
from contextlib import suppress

import psutil

import splitaudit
from benchmarks.rig import BATCH, Rig, heading, row, serving
from splitaudit.backends.processes import Child
from splitaudit.runs.folder import RunFolder
from splitaudit_core.runtime.metrics import MetricsLogger

EPOCHS = 2


def measure(rig: Rig) -> None:
    heading("One server thread, a step and a sync for each client", "CPU ms each", "Round, s", "Server, GB")
    for clients, width, cut, batch in (
        (10, rig.width, 5, BATCH),
        (10, rig.width, 8, BATCH),
        *((count, rig.width / 8, 8, 8) for count in (10, 100, 1000)),
    ):
        config = {
            "data": {"source": rig.images(clients * batch)},
            "model": {"width": width, "server_layers": cut},
            "training": {"clients": clients, "epochs": EPOCHS, "batch_size": batch},
            "compute": {"threads": 1},
        }
        run = RunFolder(splitaudit.prepare(config, rig.new_path()))
        busy, memory = _serve(run, clients)
        *_, last = MetricsLogger(run.server).recorded()
        cells = [f"{1000 * busy / clients:.0f}", f"{float(last['seconds']):.1f}", f"{memory / 1e9:.2f}"]
        row(f"{clients:,} clients, width {width:g}, N={cut}, batch {batch}", cells)


def _serve(run: RunFolder, clients: int) -> tuple[float, int]:
    """Processor seconds in the last epoch, and peak bytes."""
    with serving(run) as (children, address):
        (folders,) = run.client_groups(clients, 1)
        children.append(client := Child("clients", ["client", *folders, "--server", address], run.log("clients")))
        server, memory, busy = psutil.Process(children[0].pid), 0, {}
        while children[0].status is None:
            if client.status:
                raise splitaudit.RunError(client.failure())
            with suppress(psutil.Error):
                memory = max(memory, server.memory_info().rss)
                busy[len(list(MetricsLogger(run.server).recorded()))] = sum(server.cpu_times()[:2])
            time.sleep(0.005)
    return busy[EPOCHS - 1] - busy[EPOCHS - 2], memory

"""The memory of a whole run: the launcher and its children, with each shared page counted once."""

import json
import subprocess
import sys
import time
from contextlib import suppress

import psutil

import splitaudit
from benchmarks.rig import BATCH, Rig, Tables, compare, heading, row
from splitaudit_core.runtime.metrics import METRICS

INTERVAL = 0.2
MANY_CLIENTS, MANY_EPOCHS = 100, 30
LAUNCHER = "import json, sys, splitaudit; splitaudit.run(json.loads(sys.argv[1]), sys.argv[2], progress=False)"


def measure(rig: Rig) -> None:
    heading("Peak memory of all processes, GB", "Found", "Baseline", "Ratio")
    for cut in (5, 8) if rig.full else (5,):
        crowd = {
            "data": {"source": rig.images(MANY_CLIENTS * BATCH * (3 if rig.full else 1))},
            "model": {"width": rig.width, "server_layers": cut},
            "training": {"clients": MANY_CLIENTS, "epochs": 2 if rig.full else 1},
        }
        row(f"{MANY_CLIENTS} clients, N={cut}", [f"{max(_peaks_by_epoch(rig, crowd).values()):.2f}"])
    long = {"model": {"width": rig.width / 8}, "training": {"clients": 2, "epochs": MANY_EPOCHS}}
    peaks = _peaks_by_epoch(rig, long)
    early, late = (max(peaks.get(epoch, 0) for epoch in range(first, first + 5)) for first in (1, MANY_EPOCHS - 5))
    compare(f"Epochs {MANY_EPOCHS - 4} to {MANY_EPOCHS} against 2 to 6, digits", late, early, digits=2)


def _peaks_by_epoch(rig: Rig, config: Tables) -> dict[int, float]:
    out, peaks = rig.new_path(), {0: 0.0}
    with subprocess.Popen([sys.executable, "-c", LAUNCHER, json.dumps(config), out]) as launcher:
        while launcher.poll() is None:
            with suppress(psutil.Error):
                family = [parent := psutil.Process(launcher.pid), *parent.children(recursive=True)]
                size = sum(process.memory_full_info().pss for process in family) / 1e9
                epoch = len(path.read_bytes().splitlines()) if (path := out / "server" / METRICS).exists() else 0
                peaks[epoch] = max(size, peaks.get(epoch, 0))
            time.sleep(INTERVAL)
    if launcher.returncode:
        raise splitaudit.RunError("the run whose memory was being measured failed")
    return peaks

"""Ray and Flower, each as real processes on loopback."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import splitaudit
from support import PATIENCE, ROOT, child_named, command, identical, started, unused_address, wait_until, write_config

BIN = Path(sys.executable).parent
APP = ROOT / "flower"
PROBE = {"name": "probe", "queries": 300, "fit": {"steps": 10}}
TWO_NODES = """
import pathlib, signal, sys
from ray.cluster_utils import Cluster
node = {"num_cpus": 1, "object_store_memory": 10**8}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
cluster.add_node(**node)
pathlib.Path(sys.argv[1]).write_text(cluster.address)
signal.pause()
"""
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then listens on loopback alone.
    "PATH": os.pathsep.join([str(BIN), os.environ["PATH"]]),
}


@pytest.fixture
def service(tmp_path, monkeypatch):
    """Starts a program, and stops it and its children when the test ends."""
    for name, value in (QUIET | {"FLWR_HOME": str(tmp_path / "flwr")}).items():
        monkeypatch.setenv(name, value)
    processes = []

    def start(*words):
        with (tmp_path / f"service-{len(processes)}.log").open("w") as log:
            processes.append(psutil.Popen(list(map(str, words)), stdout=log, stderr=log, start_new_session=True))
        return processes[-1]

    yield start
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for each in (*process.children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()


def port(address=None):
    return (address or unused_address()).rpartition(":")[2]


def listening(address):
    with suppress(OSError), socket.create_connection(("127.0.0.1", int(port(address))), 1):
        return True
    return False


def worker_of_a_party(cluster):
    """A party's parent is the fork server, and the fork server's is the worker."""
    server = child_named(cluster, "splitaudit server")
    return server and server.parent().parent()


@pytest.fixture
def two_nodes(service, tmp_path, monkeypatch):
    """A Ray cluster's process, and its address."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:  # Ray's sockets need a short path.
        monkeypatch.setenv("RAY_TMPDIR", short)
        cluster = service(sys.executable, "-c", TWO_NODES, announcement := tmp_path / "address")
        yield cluster, wait_until(lambda: announcement.exists() and announcement.read_text())


@pytest.mark.slow
def test_an_audit_on_ray_judges_every_cut(config, two_nodes, tmp_path):
    settings = config(training={"clients": 1, "epochs": 6}, audit={"cuts": [1, 2], "samples": 20})
    file, out = write_config(tmp_path / "audit.toml", settings), tmp_path / "audit"
    done = command("audit", file, "--out", out, "--quick", "--check", "--ray", two_nodes[1])
    assert done.returncode == 3, done.stderr
    results = json.loads((out / "results.json").read_text())
    assert results["stopped_by"] is None
    assert all(each["verdict"] == "unsafe" and each["gain"] > 0.8 for each in results["settings"])


def test_a_sweep_on_two_ray_nodes_survives_a_killed_worker_and_equals_a_local_one(config, two_nodes, tmp_path):
    settings = config(training={"clients": 1, "epochs": 4}, attack=[PROBE], sweep={"seeds": [0, 1]})
    file, (cluster, address) = write_config(tmp_path / "sweep.toml", settings), two_nodes
    with started("sweep", file, "--out", tmp_path / "ray", "--ray", address) as sweep:
        worker = wait_until(lambda: worker_of_a_party(cluster) or sweep.poll() is not None)
        assert sweep.poll() is None, sweep.communicate()
        assert worker.cmdline()[0].startswith("ray::")
        worker.kill()
        _, errors = sweep.communicate(timeout=2 * PATIENCE)
    assert sweep.returncode == 0, errors
    local = splitaudit.sweep(file, tmp_path / "local", progress=False)
    remote = json.loads((tmp_path / "ray" / "results.json").read_text())["outcomes"]
    assert [each["fidelity"] for each in remote] == [each.fidelity for each in local.outcomes]
    for outcome in local.outcomes:
        (surrogate,) = (tmp_path / "local" / outcome.run).glob("*/surrogate.safetensors")
        assert identical(surrogate, tmp_path / "ray" / surrogate.relative_to(tmp_path / "local"))


def test_the_flower_app_on_two_supernodes_equals_a_local_run(config, service, tmp_path):
    settings = config(training={"clients": 2}, compute={"clients_per_process": 2}, attack=[PROBE])
    run, link = splitaudit.prepare(settings, tmp_path / "run"), unused_address()
    service(
        "flower-superlink",
        "--insecure",
        "--disable-runtime-dependency-installation",
        "--host=127.0.0.1",
        f"--port={port(link)}",
    )
    wait_until(lambda: listening(link))
    for folders in (f"{run / 'client-0'},{run / 'client-1'}", run / "attacker-probe"):
        service(
            "flower-supernode",
            "--insecure",
            f"--superlink={link}",
            f"--port={port()}",
            f'--node-config=folders="{folders}"',
        )
    (tmp_path / "flwr").mkdir(exist_ok=True)
    (tmp_path / "flwr" / "config.toml").write_text(f'[superlink.here]\naddress = "{link}"\ninsecure = true\n')
    options = ["--stream", "--run-config", f'folder="{run}" listen="127.0.0.1:0"']
    done = subprocess.run(["flwr", "run", APP, "here", *options], capture_output=True, text=True, timeout=2 * PATIENCE)
    assert (run / "report.html").exists(), done.stdout + done.stderr
    splitaudit.run(settings, tmp_path / "local", progress=False)
    for weights in ("victim.safetensors", "attacker-probe/surrogate.safetensors"):
        assert identical(run / weights, tmp_path / "local" / weights)

"""Ways to run parties in tests. Every one of them talks over real sockets on loopback."""

import csv
import json
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import splitaudit
from splitaudit.config.loading import LISTS
from splitaudit_client.connection import Connection, Refused
from splitaudit_core.settings import NetworkSettings
from splitaudit_core.wire.credentials import trusted_certificate

ROOT = Path(__file__).parents[1]
MODELS = Path(__file__).with_name("models.py")
COMMAND = [sys.executable, "-m", "splitaudit"]
PATIENCE = 180
NO_TRIALS = {"cost": False, "adapt": False}
# One step's batch at the small network's default cut.
ACTIVATIONS = torch.rand(4, 32, 4, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([0, 3, 9, 3])


def tiny_config(inputs, *, model=None, **tables):
    model = {"name": "small", "server_layers": 3, **(model or {})}
    if ":" not in model["name"] and model["name"] != "vgg11":
        model["name"] = f"{inputs / 'models.py'}:{model['name']}"
    config = {
        "data": {"source": str(inputs / "digits.npz"), "augment": ["crop"]},
        "model": model,
        "training": {"clients": 3, "epochs": 2, "batch_size": 32},
        "compute": {"device": "cpu", "precision": "float32", "threads": 1},
        "network": {"deadline": 120},
    }
    for name, table in tables.items():
        config[name] = {**config.get(name, {}), **table} if isinstance(table, dict) else table
    return config


def write_config(path, config):
    def assignments(table, prefix=""):
        for key, value in table.items():
            if isinstance(value, dict):
                yield from assignments(value, f"{prefix}{key}.")
            elif key not in LISTS:
                yield f"{prefix}{json.dumps(key)} = {json.dumps(value)}"

    attacks = [line for kind in LISTS for each in config.get(kind, []) for line in (f"[[{kind}]]", *assignments(each))]
    path.write_text("\n".join([*assignments(config), *attacks]))
    return path


def command(*arguments, timeout=600, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options)


@contextmanager
def started(*arguments, prefix=()):
    # A background job ignores Ctrl-C, and the command would inherit that. A handler is reset to the default instead.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda number, frame: None)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*prefix, *COMMAND, *map(str, arguments)], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition):
    expiry = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < expiry, "gave up waiting"
        time.sleep(0.02)
    return value


def address_of(run):
    wait_until((run / "server" / "address").exists)
    return (run / "server" / "address").read_text()


def unused_address():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return f"127.0.0.1:{placeholder.getsockname()[1]}"


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def all_gone(processes):
    def gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(gone, processes))


def in_thread(function, *arguments, **options):
    (future := Future()).set_running_or_notify_cancel()

    def work():
        try:
            future.set_result(function(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def serve_in_thread(run, **options):
    """Saves a process's start-up. Threads share torch's generator, so dropout is not repeatable this way."""
    server = in_thread(splitaudit.server, run / "server", listen="127.0.0.1:0", progress=False, **options)
    wait_until(lambda: server.done() or (run / "server" / "address").exists())
    return server, server.result() if server.done() else address_of(run)


def train_in_threads(config, run):
    splitaudit.prepare(config, run)
    server, address = serve_in_thread(run)
    splitaudit.client(*sorted(run.glob("client-*")), server=address, progress=False)
    server.result(PATIENCE)
    return load_file(run / "server" / "victim.safetensors")


def attack_in_threads(config, run):
    splitaudit.prepare(config, run)
    server, address = serve_in_thread(run)
    folders = sorted(run.glob("attacker-*"))
    # Only an idle server refuses this, and until then it is drawing on the random generator that the threads share.
    with connect(folders[0], address) as early, pytest.raises(splitaudit.RunError, match="join first"):
        early.fetch(0)()
    for folder in folders:
        splitaudit.attack(folder, server=address, progress=False)
    server.result(PATIENCE)
    return {attack.id: attack for attack in splitaudit.score(run, progress=False).attacks}


def run_in_threads(config, run):
    splitaudit.prepare(config, run)
    server, address = serve_in_thread(run)
    clients = in_thread(splitaudit.client, *sorted(run.glob("client-*")), server=address, progress=False)
    for folder in sorted(run.glob("attacker-*")):
        splitaudit.attack(folder, server=address, progress=False)
    clients.result(PATIENCE)
    server.result(PATIENCE)
    return splitaudit.score(run, progress=False)


def token_of(folder):
    party = json.loads((folder / "party.json").read_text())
    return party.get("token") or party["tokens"][0]


def connect(folder, address, **network):
    return Connection(address, token_of(folder), trusted_certificate(folder), NetworkSettings(**network))


def refusal(pending):
    with pytest.raises(Refused) as caught:
        pending()
    return caught.value.status, str(caught.value)


def child_named(process, text):
    for child in descendants(process):
        with suppress(psutil.NoSuchProcess):
            if text in " ".join(child.cmdline()):
                return child
    return None


def checkpoint_exists(run):
    return any((run / "server" / "checkpoints").glob("*/epoch-*"))


def identical(first, second):
    first, second = (load_file(weights) if isinstance(weights, Path) else weights for weights in (first, second))
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


class UnreliableLink:
    """A TCP relay that delays traffic at random, and can cut connections in mid-message."""

    def __init__(self, target, seed, *, delay=0.004, cut_rate=0.0):
        host, port = target.split(":")
        self._target, self._random, self._delay, self._cut_rate = (
            (host, int(port)),
            random.Random(seed),
            delay,
            cut_rate,
        )
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.cuts, self.traffic = 0, bytearray()

    def __enter__(self):
        in_thread(self._accept)
        return self

    def __exit__(self, *error):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        while True:
            near, _ = self._listener.accept()
            far = socket.create_connection(self._target)
            for end, other in ((near, far), (far, near)):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                in_thread(self._relay, end, other)

    def _relay(self, source, sink):
        with source, suppress(OSError):
            while data := source.recv(1 << 20):
                time.sleep(self._random.random() * self._delay)
                if len(data) > 10_000 and self._random.random() < self._cut_rate:
                    self.cuts += 1
                    break
                self.traffic += data
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def read_csv(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))

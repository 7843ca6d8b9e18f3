"""Print each throughput beside a baseline from the same run: python benchmarks/throughput.py --help

The images are random, in CIFAR-10's shape, because speed does not depend on what they show.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from torch.nn import functional as F

import splitaudit
from splitaudit.processes import Child, Children
from splitaudit.runs import RunFolder
from splitaudit_client.connection import Connection
from splitaudit_core.engine import start_engine
from splitaudit_core.models.split import split
from splitaudit_core.models.vgg import vgg11
from splitaudit_core.parties import AttackerParty
from splitaudit_core.settings import ComputeSettings

BATCH, CLIENTS, IMAGE = 128, 10, (3, 32, 32)
CUTS = (5, 8)


def rows_per_second(step: Callable[[], object], seconds: float) -> float:
    """`step` handles one batch, and returns only when its device has finished."""
    step()
    started, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        step()
        steps += 1
    return steps * BATCH / elapsed


def unsplit_training(width: float, device: torch.device, seconds: float) -> float:
    """A plain eager float32 loop, which is how fast the authors' code trains."""
    model = vgg11(width=width).to(device)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)
    images, labels = torch.randn(BATCH, *IMAGE, device=device), torch.randint(10, (BATCH,), device=device)

    def step() -> float:
        optimiser.zero_grad()
        (loss := F.cross_entropy(model(images), labels)).backward()
        optimiser.step()
        return loss.item()

    return rows_per_second(step, seconds)


def split_training(config: dict[str, Any], out: Path) -> float:
    """Over the last epoch, with its sync and checkpoint."""
    splitaudit.run(config, out, progress=False)
    last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    return float(last["images"] / last["seconds"])


def frozen_queries(config: dict[str, Any], out: Path, device: torch.device, seconds: float) -> tuple[float, float]:
    """Over gRPC, and the same gradients in this process."""
    model = split(vgg11(width=config["model"]["width"]).to(device), config["model"]["server_layers"])
    activations = torch.rand(BATCH, *model.activation_shape(IMAGE), device=device, requires_grad=True)
    labels, layers = torch.randint(10, (BATCH,), device=device), model.server.eval().requires_grad_(False)
    with start_engine(ComputeSettings()):
        local = rows_per_second(
            lambda: torch.autograd.grad(F.cross_entropy(layers(activations), labels), activations)[0].cpu(), seconds
        )

    run = RunFolder(splitaudit.prepare(config | {"attack": [{"name": "gan", "queries": 10**9}]}, out))
    party, steps = AttackerParty.read(run.attacker("gan")), iter(range(10**9))
    with Children() as children:
        children.append(server := Child("server", ["server", run.server, "--listen", "127.0.0.1:0"], run.log("server")))
        while not run.records.address.exists():
            if server.status is not None:
                raise splitaudit.RunError(server.failure())
            time.sleep(0.05)
        with Connection(run.records.address.read_text(), party.tokens[0], party.network) as connection:
            connection.join()()
            return rows_per_second(lambda: connection.step(0, next(steps), activations, labels)(), seconds), local


def help_seconds() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "splitaudit", "--help"], check=True, capture_output=True)
    return time.perf_counter() - started


def report(title: str, found: float, baseline: float) -> None:
    print(f"{title:<36}{found:>10,.0f}{baseline:>10,.0f}{found / baseline:>8.2f}x", flush=True)


def main(
    width: Annotated[float, typer.Option(help="Of VGG-11.")] = 1.0,
    steps: Annotated[int, typer.Option(help="Each client's steps in an epoch; CIFAR-10 gives 39.")] = 4,
    seconds: Annotated[float, typer.Option(help="How long to time each loop.")] = 6.0,
    clients_per_process: int = 1,
) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"VGG-11 at width {width:g}, batch {BATCH}, {device}, {torch.get_num_threads()} threads")
    print(f"splitaudit --help: {help_seconds():.2f} s")
    print(f"{'Rows a second':<36}{'gRPC':>10}{'Baseline':>10}{'Ratio':>9}")
    baseline = unsplit_training(width, device, seconds)
    with tempfile.TemporaryDirectory() as name:
        folder, random, rows = Path(name), np.random.default_rng(0), steps * BATCH * CLIENTS
        images, labels = random.integers(0, 256, (rows, *IMAGE), dtype=np.uint8), np.arange(rows) % 10
        np.savez(folder / "data.npz", x_train=images, y_train=labels, x_test=images[:10], y_test=labels[:10])
        for cut in CUTS:
            config: dict[str, Any] = {
                "data": {"source": str(folder / "data.npz")},
                "model": {"width": width, "server_layers": cut},
                "training": {"clients": CLIENTS, "batch_size": BATCH, "epochs": 2},
                "compute": {"clients_per_process": clients_per_process},
            }
            report(f"Training, ten clients, N={cut}", split_training(config, folder / f"training-{cut}"), baseline)
            config["model"]["weights"] = str(folder / f"training-{cut}" / "victim.safetensors")
            report(f"Frozen queries, N={cut}", *frozen_queries(config, folder / f"frozen-{cut}", device, seconds))


if __name__ == "__main__":
    typer.run(main)

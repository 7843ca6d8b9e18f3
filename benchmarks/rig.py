"""What the sections share. The images are random, in CIFAR-10's shape, because speed does not depend on them."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

import splitaudit
from splitaudit.backends.processes import Child, Children
from splitaudit.runs.folder import RunFolder
from splitaudit_core.models.builtin.vgg import vgg11
from splitaudit_core.runtime.files import write_tensors
from splitaudit_core.runtime.metrics import MetricsLogger

BATCH, CLIENTS, IMAGE = 128, 10, (3, 32, 32)
LOOP_SECONDS = 6.0

Tables = dict[str, Any]


class Rig:
    def __init__(self, folder: Path, width: float, full: bool) -> None:
        self._folder, self._numbers = folder, itertools.count()
        self.width, self.full, self._baseline = width, full, 0.0
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def new_path(self) -> Path:
        return self._folder / str(next(self._numbers))

    def images(self, rows: int, test_rows: int = 10) -> str:
        if not (path := self._folder / f"images-{rows}-{test_rows}.npz").exists():
            images = np.random.default_rng(0).integers(0, 256, (rows, *IMAGE), dtype=np.uint8)
            labels = np.arange(rows) % 10
            np.savez(path, x_train=images, y_train=labels, x_test=images[:test_rows], y_test=labels[:test_rows])
        return str(path)

    @torch.no_grad()
    def frozen_model(self, cut: int, width: float | None = None) -> Tables:
        """A [model] table with random weights, and BatchNorm statistics that keep its activations at a usual size."""
        model = vgg11(width=(width := width or self.width))
        torch.optim.swa_utils.update_bn([torch.randn(16, *IMAGE)], model)
        write_tensors(weights := self.new_path(), model.state_dict())
        return {"width": width, "server_layers": cut, "weights": str(weights)}

    def run(self, config: Tables) -> RunFolder:
        results = splitaudit.run(config, out := self.new_path(), progress=False)
        if not results.complete:
            raise splitaudit.RunError("\n".join(results.warnings))
        return RunFolder(out)

    def baseline(self) -> float:
        """Images a second in a plain unsplit eager float32 loop, which is how fast the authors' code trains.

        It is the best of all calls so far, so that a slow moment on a shared machine cannot flatter us.
        """
        model = vgg11(width=self.width).to(self.device)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)
        images, labels = torch.randn(BATCH, *IMAGE, device=self.device), torch.randint(10, (BATCH,), device=self.device)

        def step() -> float:
            optimiser.zero_grad()
            (loss := F.cross_entropy(model(images), labels)).backward()
            optimiser.step()
            return loss.item()

        self._baseline = max(self._baseline, rows_per_second(step))
        return self._baseline


def rows_per_second(step: Callable[[], object]) -> float:
    """`step` handles one batch, and returns only when its device has finished."""
    step()
    started, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < LOOP_SECONDS:
        step()
        steps += 1
    return steps * BATCH / elapsed


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def last_epoch_rate(run: RunFolder) -> float:
    """Images a second, with the epoch's sync and checkpoints."""
    *_, last = MetricsLogger(run.server).recorded()
    return float(last["images"]) / float(last["seconds"])


@contextmanager
def serving(run: RunFolder) -> Iterator[tuple[Children, str]]:
    """The run's server as a process, first among the children, and its address."""
    with Children() as children:
        children.append(server := Child("server", ["server", run.server, "--listen", "127.0.0.1:0"], run.log("server")))
        while not run.records.address.exists():
            if server.status is not None:
                raise splitaudit.RunError(server.failure())
            time.sleep(0.05)
        yield children, run.records.address.read_text()


def heading(title: str, *columns: str) -> None:
    print()
    row(title, columns)


def row(title: str, cells: Sequence[str], note: str = "") -> None:
    print(f"{title:<52}{''.join(f'{cell:>12}' for cell in cells)}  {note}".rstrip(), flush=True)


def compare(title: str, found: float, baseline: float, *, note: str = "", digits: int = 0) -> None:
    row(title, [f"{found:,.{digits}f}", f"{baseline:,.{digits}f}", f"{found / baseline:.2f}x"], note)

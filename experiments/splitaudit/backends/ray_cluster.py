"""A sweep's runs as Ray tasks. A prepared folder goes to a worker, and the files that changed there come back."""

import logging
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import ray
import torch

from splitaudit.backends.machines import Machines
from splitaudit.config.identity import code_digest
from splitaudit.runs.deadline import OutOfTime, seconds_left
from splitaudit.runs.execute import execute
from splitaudit.runs.folder import RunFolder, RunPlan
from splitaudit.runs.prepare import environment
from splitaudit_core.errors import InputError, RunError
from splitaudit_core.runtime.compute import thread_budget
from splitaudit_core.runtime.files import write_bytes

RETRIES = 3
Files = dict[str, bytes]


class Cluster(Machines):
    def __init__(self, gpus: float | None) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._most_cpus, most_gpus = (int(max(node.get(kind, 0) for node in nodes)) for kind in ("CPU", "GPU"))
        if not self._most_cpus or (gpus or 0) > most_gpus:
            raise InputError(f"the Ray cluster's largest node has {self._most_cpus} CPUs and {most_gpus} GPUs to give")
        self._gpus = min(1, most_gpus) if gpus is None else gpus
        # Ray decides when and where. These threads only keep enough runs prepared to fill the cluster.
        busy = ray.cluster_resources()["GPU"] / self._gpus if self._gpus else ray.cluster_resources()["CPU"]
        self.closed = False
        self.threads = ThreadPoolExecutor(2 * math.ceil(busy))

    def map[Job, Result](self, function: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        try:
            yield from self.threads.map(function, jobs, timeout=left if (left := seconds_left()) < math.inf else None)
        except TimeoutError:
            raise OutOfTime from None

    def execute(self, run: RunFolder, plan: RunPlan) -> None:
        if self.closed:  # A thread that was waiting for a victim must not start Ray again.
            raise RunError("the sweep was stopped")
        compute = plan.config.compute
        threads = compute.threads or min(thread_budget(), self._most_cpus)
        resources = {"num_cpus": min(threads, self._most_cpus), "num_gpus": self._gpus * (compute.device != "cpu")}
        # A worker that has used a GPU keeps its context there, so it is not used again.
        task = ray.remote(max_calls=1 if resources["num_gpus"] else 0)(_execute_here)
        task = task.options(max_retries=RETRIES, **resources)
        try:
            files, error = ray.get(task.remote(_read(run.root), threads, code_digest()))
        except ray.exceptions.RayError as failure:
            raise RunError(f"Ray could not finish {run.root}: {_reason(failure)}") from None
        for name in sorted(files, key=lambda name: name == run.results.name):  # The results say that all is there.
            write_bytes(run.root / name, files[name])
        if error:
            raise RunError(error.replace("{run}", str(run.root)))


@contextmanager
def connected(address: str, gpus: float | None) -> Iterator[Cluster]:
    if gpus is not None and not (0 <= gpus <= 1):
        raise InputError(f"--gpus is {gpus}, and a run can use at most one: give a share from 0 to 1")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if ours := not ray.is_initialized():
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise InputError(f"--ray: cannot join a cluster at {address}: {error}") from None
    cluster = None
    try:
        yield (cluster := Cluster(gpus))
    finally:
        if cluster:
            cluster.closed = True
            cluster.threads.shutdown(wait=False, cancel_futures=True)
        if ours:
            ray.shutdown()


def _execute_here(files: Files, threads: int, wanted_code: str) -> tuple[Files, str | None]:
    if code_digest() != wanted_code:
        return {}, "a Ray worker has other code than this splitaudit: install the same version on every node"
    if not ray.get_gpu_ids():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray leaves a task that asked for none free to take any.
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory(prefix="splitaudit-") as folder:
        run, error = RunFolder(Path(folder)), None
        for name, content in files.items():
            write_bytes(run.root / name, content)
        try:
            plan = RunPlan.read(run.root)
            (plan := plan.model_copy(update={"environment": environment()})).write(run.root)
            execute(run, plan, progress=False)
        except (InputError, RunError) as failure:
            error = str(failure).replace(folder, "{run}")
        return {name: content for name, content in _read(run.root).items() if content != files.get(name)}, error


def _reason(failure: Exception) -> str:
    """Without the worker's traceback. An error from CUDA has several lines, of which the first says most."""
    return " ".join(str(getattr(failure, "cause", failure)).split())


def _read(folder: Path) -> Files:
    paths = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}

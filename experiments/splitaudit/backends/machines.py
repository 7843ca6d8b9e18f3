"""Where a sweep's runs take place."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec

from splitaudit.runs.execute import execute
from splitaudit.runs.folder import RunFolder, RunPlan
from splitaudit_core.errors import InputError


@dataclass
class Machines:
    """This machine, one run at a time."""

    progress: bool

    def map[Job, Result](self, function: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        return map(function, jobs)

    def execute(self, run: RunFolder, plan: RunPlan) -> None:
        execute(run, plan, progress=self.progress)


def machines_at(ray: str | None, gpus: float | None, *, progress: bool) -> AbstractContextManager[Machines]:
    if ray is None:
        if gpus is not None:
            raise InputError("--gpus is each run's share of a Ray cluster's GPUs, so it needs --ray")
        return nullcontext(Machines(progress))
    if not find_spec("ray"):
        raise InputError("--ray needs Ray: install splitaudit with its extra, as in pip install '.[ray]'")
    from splitaudit.backends.ray_cluster import connected

    return connected(ray, gpus)

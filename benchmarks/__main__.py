import os
import sys
import tempfile
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks import attacks, capacity, commands, memory, scaling, throughput
from benchmarks.rig import Rig
from splitaudit.backends.processes import ALLOCATOR_ENVIRONMENT

SECTIONS = {
    "training": throughput.training,
    "queries": throughput.queries,
    "delay": throughput.delay,
    "attacks": attacks.measure,
    "memory": memory.measure,
    "scaling": scaling.measure,
    "capacity": capacity.measure,
    "commands": commands.measure,
}
Section = StrEnum("Section", list(SECTIONS))  # type: ignore[misc]


def main(
    sections: Annotated[list[Section] | None, typer.Argument(help="All of them by default.")] = None,
    width: Annotated[float, typer.Option(help="Of VGG-11.")] = 1.0,
    full: Annotated[bool, typer.Option(help="Whole epochs and attacks, with nothing extrapolated.")] = False,
) -> None:
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(Path(folder), width, full)
        print(
            f"VGG-11 at width {width:g} on {rig.device}, {torch.get_num_threads()} threads, torch {torch.__version__}"
        )
        for name in sections or SECTIONS:
            SECTIONS[name](rig)
    print(f"\nThe benchmark took {time.perf_counter() - started:.0f} s.")


if ALLOCATOR_ENVIRONMENT.keys() <= os.environ.keys():
    typer.run(main)
else:  # Baselines get the allocator that the parties have, and glibc reads its settings only at the start.
    os.execve(sys.executable, sys.orig_argv, ALLOCATOR_ENVIRONMENT | dict(os.environ))

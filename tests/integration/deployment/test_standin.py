"""The CUDA branches on a machine with no GPU. The stand-in shows that they run, and nothing of a real GPU."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

from support import ROOT

BRANCHES = Path(__file__).with_name("test_cuda_branches.py")
GROUPS = ("attacks_on_a_frozen", "attacks_on_a_learning", "defence", "ones_own", "an_audit", "step")
STANDIN = {"PYTHONPATH": str(ROOT / "tests" / "standin")}
TRIAL = "import torch; torch.nn.Linear(2, 2).cuda()(torch.rand(1, 2, device='cuda')).sum().backward()"


def on_the_standin(*arguments):
    environment = os.environ | STANDIN
    return subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)


@cache
def misfit():
    """It needs Linux, a C compiler, and the private interfaces of a CUDA build of torch."""
    if torch.cuda.is_available():
        return "there is a real GPU"
    trial = on_the_standin("-c", TRIAL)
    return trial.returncode and f"the stand-in does not fit torch {torch.__version__}: {trial.stderr[-300:]}"


@pytest.mark.slow
@pytest.mark.parametrize("group", [*GROUPS, f"not ({' or '.join(GROUPS)})"], ids=[*GROUPS, "others"])
def test_the_cuda_branches_run(group, tmp_path):
    if reason := misfit():
        pytest.skip(reason)
    done = on_the_standin(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}", BRANCHES, "-k", group
    )
    assert done.returncode == 0, done.stdout[-6000:]
    assert "skipped" not in done.stdout.splitlines()[-1]


@pytest.mark.slow
def test_the_gpu_benchmark_goes_on_where_it_was_stopped(tmp_path):
    if reason := misfit():
        pytest.skip(reason)

    def rehearse(**variables):
        environment = os.environ | STANDIN | {"REHEARSE": "1", "PYTHON": sys.executable} | variables
        script = [ROOT / "benchmarks" / "gpu.sh", tmp_path, "training", "n8"]
        return subprocess.run(script, env=environment, capture_output=True, text=True)

    assert rehearse(SECONDS_EACH="1").returncode == 124
    assert not (tmp_path / "training.txt").exists()
    assert (done := rehearse()).returncode == 0, done.stderr
    assert "seconds for 2 epochs" in (tmp_path / "training.txt").read_text()
    assert (tmp_path / "n8.txt").read_text().count("against at least") == 10
    assert rehearse().stdout == ""

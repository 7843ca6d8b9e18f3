import pytest
import torch

import splitaudit
from splitaudit_core.runtime.compute import start_compute
from splitaudit_core.settings import ComputeSettings


def test_threads_are_weighed_where_they_are_started(config, monkeypatch, tmp_path):
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    assert splitaudit.prepare(config(compute={"threads": 128}), tmp_path / "for-a-larger-host").exists()
    with pytest.raises(splitaudit.InputError, match="limit is 64 on these 2 cores"):
        start_compute(ComputeSettings(threads=128)).__enter__()
    with pytest.raises(splitaudit.InputError, match="--threads asks for 100,000"):
        start_compute(ComputeSettings(), threads=100_000).__enter__()
    for settings, threads in ((ComputeSettings(threads=4), None), (ComputeSettings(threads=128), 4)):
        with start_compute(settings, threads=threads):
            assert torch.get_num_threads() == 4

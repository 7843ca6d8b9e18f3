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


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a host with no GPU")
def test_a_run_for_gpus_can_be_prepared_here_and_not_run(config, tmp_path):
    settings = config(compute={"device": "cuda"})
    assert splitaudit.prepare(settings, tmp_path / "prepared").exists()
    for start in (
        lambda: splitaudit.run(settings, tmp_path / "run"),
        lambda: splitaudit.server(tmp_path / "prepared" / "server"),
    ):
        with pytest.raises(splitaudit.InputError, match="device is cuda, but torch sees 0 CUDA devices"):
            start()
    assert not (tmp_path / "run").exists()

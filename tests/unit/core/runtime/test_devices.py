import pytest
import torch

from splitaudit_core.errors import InputError
from splitaudit_core.runtime.devices import CPU, choose_device, client_processes, on_this_host
from splitaudit_core.settings import ComputeSettings


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)

    return pretend


@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_parties_take_the_gpus_in_turn(gpus, name):
    gpus(3)
    assert [choose_device(name, place).index for place in (0, 1, 2, 3, -1)] == [0, 1, 2, 0, 2]
    assert {choose_device("cuda:1", place).index for place in range(3)} == {1}
    assert choose_device("cpu", 1) == CPU


@pytest.mark.parametrize(("name", "count"), [("cuda", 0), ("cuda:0", 0), ("cuda:2", 2)])
def test_a_party_needs_the_gpu_that_was_asked_for_and_the_scorer_does_not(gpus, name, count):
    gpus(count)
    with pytest.raises(InputError, match=f"compute.device is {name}, but torch sees {count} CUDA devices"):
        choose_device(name)
    assert on_this_host(ComputeSettings(device=name)).device == "auto"


def test_a_gpu_has_few_client_processes_unless_told_otherwise(gpus):
    for count, settings, processes in ((0, {}, 10), (1, {}, 4), (2, {}, 8), (2, {"device": "cuda:1"}, 4)):
        gpus(count)
        assert client_processes(ComputeSettings(**settings), 10) == processes
    assert client_processes(ComputeSettings(clients_per_process=1), 10) == 10

"""Training over gRPC computes what the plain algorithms do."""

import copy
import json
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

import models
import splitaudit
from samples import subset
from splitaudit_client.batches import EpochBatches
from splitaudit_core.data.stored import LabelledSet
from splitaudit_core.parties import ClientParty
from splitaudit_core.settings import ComputeSettings
from support import PATIENCE, UnreliableLink, address_of, identical, started, train_in_threads

PLAIN = {"schedule": "constant", "learning_rate": 0.01, "momentum": 0.9, "weight_decay": 5e-4}
UNAUGMENTED = {"augment": [], "mean": [0.5], "std": [0.25]}


def batches(run, client, epoch, steps):
    folder = run / f"client-{client}"
    data = load_file(folder / "data.safetensors")
    order = EpochBatches(ClientParty.read(folder), LabelledSet(data["pixels"], data["labels"]), epoch).rows[:steps]
    return [((data["pixels"][rows] / 255 - 0.5) / 0.25, data["labels"][rows]) for rows in order]


def initial(model, run):
    model.load_state_dict(load_file(run / "server" / "initial.safetensors"))
    return model


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)


@pytest.mark.parametrize("server_layers", range(1, 11))
def test_one_client_equals_unsplit_training(config, inputs, tmp_path, server_layers):
    run = tmp_path / "run"
    settings = config(
        data={**UNAUGMENTED, "source": subset(inputs, tmp_path / "few.npz", 128)},
        model={"name": "vgg_without_dropout", "server_layers": server_layers},
        training={**PLAIN, "clients": 1, "epochs": 2, "batch_size": 64},
    )
    split = train_in_threads(settings, run)

    model = initial(models.vgg_without_dropout(), run)
    optimiser = sgd(model)
    for epoch in range(2):
        for images, labels in batches(run, 0, epoch, steps=2):
            optimiser.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimiser.step()
    torch.testing.assert_close(split, dict(model.state_dict()), rtol=1e-4, atol=1e-5)
    moved = split["conv1.weight"] - load_file(run / "server" / "initial.safetensors")["conv1.weight"]
    assert moved.abs().max() > 1e-3


@pytest.mark.parametrize("update", ["sequential", "summed"])
def test_three_clients_equal_algorithm_1(config, inputs, tmp_path, update):
    run = tmp_path / "run"
    settings = config(
        data={**UNAUGMENTED, "source": subset(inputs, tmp_path / "few.npz", 300)},
        model={"name": "small_without_dropout"},
        training={**PLAIN, "update": update},
    )
    splitaudit.run(settings, run, progress=False)

    model = initial(models.small_without_dropout(), run)
    server, clients = model[2:], [copy.deepcopy(model[:2]) for _ in range(3)]
    server_optimiser, optimisers = sgd(server), [sgd(client) for client in clients]
    for epoch in range(2):
        for step in zip(*(batches(run, client, epoch, steps=3) for client in range(3)), strict=True):
            for turn, (images, labels) in enumerate(step):
                optimisers[turn].zero_grad()
                F.cross_entropy(server(clients[turn](images)), labels).backward()
                optimisers[turn].step()
                if update == "sequential" or turn == 2:
                    server_optimiser.step()
                    server_optimiser.zero_grad()
        mean = {name: sum(client.state_dict()[name] for client in clients) / 3 for name in clients[0].state_dict()}
        for client in (*clients, model[:2]):
            client.load_state_dict(mean)
    torch.testing.assert_close(load_file(run / "victim.safetensors"), dict(model.state_dict()), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_delays_cuts_and_process_layout_leave_weights_bit_identical(config, tmp_path):
    clean, rough = tmp_path / "clean", tmp_path / "rough"
    splitaudit.run(config(compute={"clients_per_process": 3}), clean, progress=False)

    splitaudit.prepare(config(), rough)
    with ExitStack() as stack:
        server = stack.enter_context(started("server", rough / "server", "--listen", "127.0.0.1:0"))
        links = [stack.enter_context(UnreliableLink(address_of(rough), seed, cut_rate=0.1)) for seed in range(3)]
        clients = [
            stack.enter_context(started("client", rough / f"client-{index}", "--server", links[index].address))
            for index in (2, 0, 1)
        ]
        assert [process.wait(PATIENCE) for process in (*clients, server)] == [0] * 4
    assert sum(link.cuts for link in links) > 3
    assert identical(clean / "victim.safetensors", rough / "server" / "victim.safetensors")


@pytest.mark.parametrize(("shard", "rows"), [(1, 2), (7, 7), (9, 8)])
def test_awkward_shards_still_train(config, inputs, tmp_path, shard, rows):
    settings = config(
        data={"source": subset(inputs, tmp_path / "few.npz", 3 * shard)},
        model={"name": "flat_with_batch_norm", "server_layers": 2},
        training={"batch_size": 8, "epochs": 1},
    )
    weights = train_in_threads(settings, tmp_path / "run")
    assert json.loads((tmp_path / "run" / "server" / "metrics.jsonl").read_text())["images"] == 3 * rows
    assert weights["1.1.num_batches_tracked"] == 1
    assert weights["2.1.num_batches_tracked"] == 3


@pytest.mark.slow
def test_many_clients_share_processes_and_get_the_same_result(config, tmp_path):
    settings = config(model={"name": "small_without_dropout"}, training={"clients": 25, "batch_size": 16})
    assert ComputeSettings().client_processes(25) == 1
    splitaudit.run(settings, tmp_path / "run", overrides=["compute.clients_per_process=13"], progress=False)
    assert len(list((tmp_path / "run" / "logs").glob("client-*"))) == 2
    assert identical(tmp_path / "run" / "victim.safetensors", train_in_threads(settings, tmp_path / "together"))


def test_messages_over_four_mebibytes_pass_both_ways(config, inputs, tmp_path):
    settings = config(
        data={"source": subset(inputs, tmp_path / "few.npz", 32)},
        model={"name": "wide", "server_layers": 1},
        training={"clients": 1, "epochs": 1},
    )
    weights = train_in_threads(settings, tmp_path / "run")
    assert not identical(weights, tmp_path / "run" / "server" / "initial.safetensors")
    with pytest.raises(splitaudit.InputError, match=r"network\.max_message_mb is 4"):
        splitaudit.prepare(settings | {"network": {"max_message_mb": 4}}, tmp_path / "capped")


def test_bfloat16_training_learns(config, tmp_path):
    train_in_threads(config(compute={"precision": "bfloat16"}, training={"epochs": 4}), tmp_path / "run")
    assert splitaudit.score(tmp_path / "run", progress=False).victim.accuracy > 0.7


def test_a_diverged_victim_is_an_error(config, tmp_path):
    settings = config(training={"clients": 1, "learning_rate": 1e8}, attack=[{"name": "train"}])
    with pytest.raises(splitaudit.RunError, match="training diverged"):
        splitaudit.run(settings, tmp_path / "run", progress=False)
    assert not (tmp_path / "run" / "results.json").exists()


def test_an_epoch_may_be_shorter_than_a_shard(config, tmp_path):
    train_in_threads(config(training={"epochs": 3, "steps_per_epoch": 2}), tmp_path)
    lines = (tmp_path / "server" / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["images"] for line in lines] == [2 * 3 * 32] * 3


def test_a_model_that_names_a_device_runs_on_its_partys(config, tmp_path):
    settings = config(model={"name": "NamesDevices", "server_layers": 2}, training={"clients": 1, "epochs": 4})
    results = splitaudit.run(settings, tmp_path, progress=False)
    assert results.victim.accuracy > 0.5
    assert results.devices == {"server": ["cpu"], "client-0": ["cpu"], "scorer": ["cpu"]}

"""Cuts that a mask, indices or the input itself cross beside the activations."""

import grpc
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

import splitaudit
from splitaudit_client.batches import EpochBatches
from splitaudit_core.data.stored import LabelledSet
from splitaudit_core.parties import ClientParty
from splitaudit_core.settings import NetworkSettings
from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_core.wire import splitaudit_pb2_grpc as stubs
from splitaudit_core.wire.channels import dial
from splitaudit_core.wire.codec import TORCH_DTYPES, encode
from splitaudit_core.wire.credentials import trusted_certificate
from support import PATIENCE, connect, serve_in_thread, token_of, train_in_threads

MODEL = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(6, 12), nn.Linear(12, 12), nn.Linear(18, 2)
        self.offsets = nn.Embedding(6, 12)

    def forward(self, rows):
        mask, largest = rows[:, :1] > 0, rows.argmax(1)
        hidden = self.second(self.first(rows).relu()).tanh() * mask
        return self.head(torch.cat([hidden + self.offsets(largest), rows], 1))


def build():
    return Net()
"""


@pytest.fixture
def settings(tmp_path):
    rows = np.random.default_rng(0).normal(size=(800, 6))
    np.savez(tmp_path / "rows.npz", x=rows, y=(rows[:, 0] > 0) * rows[:, 1] + rows[:, 2] > 0)
    (tmp_path / "model.py").write_text(MODEL)
    return {
        "data": {"source": str(tmp_path / "rows.npz")},
        "model": {"name": f"{tmp_path / 'model.py'}:build", "server_layers": 3},
        "training": {"clients": 1, "epochs": 3, "batch_size": 32, "schedule": "constant"},
        "compute": {"device": "cpu", "precision": "float32", "threads": 1},
    }


def test_one_client_over_grpc_equals_unsplit_training(settings, tmp_path):
    trained, scope = train_in_threads(settings, run := tmp_path / "run"), {}
    exec(MODEL, scope)
    (model := scope["build"]()).load_state_dict(load_file(run / "server" / "initial.safetensors"))
    optimiser = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
    party, shard = ClientParty.read(run / "client-0"), LabelledSet.read(run / "client-0" / "data.safetensors", "cpu")
    for epoch in range(3):
        for step in range(party.steps_per_epoch):
            inputs, labels = EpochBatches(party, shard, epoch)[step]
            optimiser.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimiser.step()
    torch.testing.assert_close(trained, dict(model.state_dict()))


@pytest.mark.slow
def test_such_a_cut_is_attacked_and_inverted_and_the_sent_inputs_are_named(settings, tmp_path):
    attacks = [{"name": "probe", "queries": 2000, "fit": {"steps": 300}}]
    tables = {"attack": attacks, "inversion": [{"name": "decoder", "steps": 100}]}
    results = splitaudit.run(settings | tables, tmp_path / "run", progress=False)
    assert results.attacks[0].fidelity > 0.95
    assert results.inversions[0].mse < 0.05
    assert [caveat.blocks for caveat in results.caveats if "send them as they are" in caveat.text] == [True]


def test_extras_keep_their_types_on_the_wire_and_bad_ones_are_refused(settings, tmp_path):
    settings = settings | {"training": {"epochs": 0}, "attack": [{"name": "probe"}]}
    folder = splitaudit.prepare(settings, tmp_path / "run") / "attacker-probe"
    server, address = serve_in_thread(tmp_path / "run")
    with (
        connect(folder, address) as connection,
        dial(address, trusted_certificate(folder), NetworkSettings()) as channel,
    ):
        session = connection.join()()
        good = {each.name: torch.ones(2, *each.shape, dtype=TORCH_DTYPES[each.dtype]) for each in session.extras}
        names = {tensor.dtype: name for name, tensor in good.items()}
        assert names.keys() == {torch.float32, torch.int64, torch.bool}

        def step(extras):
            request = pb.StepRequest()
            encode(torch.ones(2, *session.activation_shape), request.activations)
            encode(torch.tensor([0, 1]), request.labels)
            for name, tensor in extras.items():
                encode(tensor, request.extras[name])
            return stubs.SplitLearningStub(channel).Step(
                request, metadata=[("authorization", f"Bearer {token_of(folder)}")]
            )

        index, floats = names[torch.int64], names[torch.float32]
        for bad in (
            {},
            good | {"unknown": torch.ones(2)},
            good | {index: good[index].float()},
            good | {index: good[index][:1]},
            good | {index: 99 * good[index]},
            good | {index: 2**40 * good[index]},
            good | {floats: good[floats] / 0},
        ):
            with pytest.raises(grpc.RpcError) as refused:
                step(bad)
            assert refused.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert list(step(good).extra_gradients) == [floats]
        connection.complete()
    server.result(PATIENCE)

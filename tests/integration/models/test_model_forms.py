"""Frozen parts, wrappers, rebuilt weights and recurrent layers at work."""

import copy
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrizations, prune

import splitaudit
from models import digits, plain
from samples import Forward, victim_of
from support import NO_TRIALS, run_in_threads, train_in_threads

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::UserWarning")

PROBE = {"name": "probe", "queries": 41, "synthesis_steps": 1, "fit": {"steps": 3}}


def test_a_frozen_branch_meets_no_weight_decay(untrained, tmp_path):
    def forward(self, x):
        with torch.no_grad():
            frozen = self.body(x)
        return self.head(frozen + self.side(x.flatten(1)))

    model = Forward(forward)
    model.side = nn.Linear(64, 32)
    settings = untrained(model, training={"clients": 2}, defence=[{"name": "l1"}], assessment=NO_TRIALS)
    after = train_in_threads(settings, tmp_path)
    moved = {name.partition(".")[0] for name, value in model.state_dict().items() if not value.equal(after[name])}
    assert moved == {"head", "side"}


REBUILT = {
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
    "new weight_norm": parametrizations.weight_norm,
    "new spectral_norm": parametrizations.spectral_norm,
}


@pytest.mark.parametrize("kind", REBUILT)
def test_rebuilt_weights_are_trained_attacked_and_scored(untrained, inputs, tmp_path, kind):
    torch.manual_seed(0)
    model = plain()
    for index in (0, 3, 5):
        REBUILT[kind](model[index])
    settings = untrained(
        model,
        2,
        data={"mean": 0.3, "std": 0.4},
        training={"epochs": 3},
        attack=[PROBE],
        inversion=[{"name": "optimisation", "steps": 2}],
    )
    assert len(splitaudit.cuts(settings)) == 2
    results = run_in_threads(settings, tmp_path)
    assert (results.attacks[0].status, results.inversions[0].status) == ("done", "done")
    model.load_state_dict(load_file(tmp_path / "victim.safetensors"))
    images, labels = digits(inputs, "test")
    accuracy = (model.eval()((images - 0.3) / 0.4).argmax(1) == labels).float().mean()
    assert results.victim.accuracy == pytest.approx(float(accuracy), abs=0.005)
    assert accuracy > 0.3


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_wrappers_are_taken_off(untrained, process_group):
    model, images = plain(), torch.rand(2, 1, 8, 8)
    nested, in_place = copy.deepcopy(model), copy.deepcopy(model)
    nested[0], nested[3] = nn.DataParallel(nested[0]), torch.compile(nn.DataParallel(nested[3]))
    in_place.compile()
    in_place[0].forward = torch.compile(in_place[0].forward)
    distributed = nn.parallel.DistributedDataParallel(model)
    for wrapped in (nn.DataParallel(model), torch.compile(distributed), nn.DataParallel(nested), in_place):
        whole = victim_of(untrained(wrapped, 2)).model.whole
        assert whole.state_dict().keys() == model.state_dict().keys()
        assert torch.equal(whole(images), model(images))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_train_and_are_attacked(untrained, tmp_path, kind):
    def forward(self, x):
        return self.head(self.body[1](self.body[0](x[:, 0]))[0][:, -1])

    model = Forward(forward, nn.ModuleList([nn.Linear(8, 16), kind(16, 32, batch_first=True)]))
    results = run_in_threads(untrained(model, 2, attack=[PROBE]), tmp_path / "run")
    assert results.attacks[0].status == "done"
    first, last = (load_file(tmp_path / "run" / each) for each in ("server/initial.safetensors", "victim.safetensors"))
    assert not first["body.1.weight_hh_l0"].equal(last["body.1.weight_hh_l0"])

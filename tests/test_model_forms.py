"""Frozen parts, wrappers, rebuilt weights and other ways in which users write their models."""

import copy
import math
import sys
from collections import namedtuple
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import splitaudit
from models import digits, plain
from splitaudit.config.inputs import Inputs
from splitaudit.config.loading import load_config
from splitaudit.victim.build import build_victim
from support import NO_TRIALS, run_in_threads, train_in_threads

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::UserWarning")

PROBE = {"name": "probe", "queries": 41, "synthesis_steps": 1, "fit": {"steps": 3}}


@pytest.fixture
def untrained(config):
    def make(model, server_layers=1, **tables):
        training = {"clients": 1, "epochs": 1, "batch_size": 64} | tables.pop("training", {})
        table = {"module": model, "trained": False, "server_layers": server_layers}
        return config(training=training, **tables) | {"model": table}

    return make


def victim_of(settings):
    return build_victim(config := load_config(settings), Inputs().dataset(config))


class Forward(nn.Module):
    def __init__(self, forward, body=None):
        super().__init__()
        self.body, self.head, self.function = body or plain()[:5], nn.Linear(32, 10), forward

    def forward(self, x):
        return self.function(self, x)


def under(context):
    def forward(self, x):
        with context():
            x = self.body(x)
        return self.head(x.clone())

    return forward


class FrozenBlock(nn.Module):
    def __init__(self, stop):
        super().__init__()
        self.layer, self.stop = nn.Linear(512, 32), stop

    def forward(self, x):
        with torch.set_grad_enabled(self.stop is not None):
            return (self.stop or torch.relu)(self.layer(x))


def inner(stop):
    return Forward(lambda self, x: self.head(self.body(x)), nn.Sequential(*plain()[:3], FrozenBlock(stop)))


FROZEN = {
    "no_grad": lambda: Forward(under(torch.no_grad)),
    "inference_mode": lambda: Forward(under(torch.inference_mode)),
    "detach": lambda: Forward(lambda self, x: self.head(self.body(x).detach())),
    "data": lambda: Forward(lambda self, x: self.head(self.body(x).data)),
    "inner set_grad_enabled": lambda: inner(None),
    "inner detach": lambda: inner(lambda x: x.detach()),
}


@pytest.mark.parametrize("kind", FROZEN)
def test_a_cut_with_no_gradient_is_left_out_and_refused(untrained, kind):
    assert [cut.server_layers for cut in splitaudit.cuts(untrained(FROZEN[kind]()))] == [1]
    with pytest.raises(splitaudit.InputError, match="that cut has no gradient"):
        victim_of(untrained(FROZEN[kind](), 2))
    # Whoever holds the client half can differentiate it, as Craft-ME and inversion do.
    client, images = victim_of(untrained(FROZEN[kind]())).model.client, torch.rand(2, 1, 8, 8, requires_grad=True)
    assert torch.autograd.grad(client(images).square().sum(), images)[0].any()
    assert not any(parameter.requires_grad for parameter in client.parameters())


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


class Squeezed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Conv2d(1, 4, 3), nn.Conv2d(4, 8, 3), nn.Linear(8, 10)

    def forward(self, x):
        return self.head(F.adaptive_avg_pool2d(self.second(self.first(x)), 1).squeeze()).log_softmax(dim=1)


@pytest.mark.parametrize("server_layers", [1, 2])
def test_a_batch_of_one_gets_the_answer_that_it_would_among_others(untrained, server_layers):
    whole, images = victim_of(untrained(Squeezed(), server_layers)).model.whole, torch.rand(3, 1, 8, 8)
    assert torch.allclose(whole(images[:1]), whole(images)[:1], atol=1e-6)


def test_batch_norm_without_running_statistics_takes_a_batch_of_one(untrained):
    settings = untrained(plain(nn.BatchNorm1d(32, track_running_stats=False), nn.Linear(32, 10)), 2)
    assert [cut.server_macs for cut in splitaudit.cuts(settings)] == [320, 320 + 512 * 32]
    assert victim_of(settings).model.whole(torch.rand(1, 1, 8, 8)).shape == (1, 10)


Output = namedtuple("Output", ["features", "logits"])
FORMS = {
    "inline layer": lambda self, x: self.head(nn.ReLU()(self.body(x))),
    "dict": lambda self, x: {"features": (features := self.body(x)), "logits": self.head(features)},
    "object": lambda self, x: SimpleNamespace(logits=self.head(self.body(x))),
    "named tuple": lambda self, x: Output(features := self.body(x), self.head(features)),
}


class Lengths(Forward):
    def forward(self, x):
        hidden = self.body(x.view(len(x), 1, 8, 8))
        return self.head(hidden.view(len(hidden), -1) * math.sqrt(hidden.size(1) / 32)).view(len(x), -1)


class DictHead(nn.Linear):
    def forward(self, x):
        return {"logits": super().forward(x)}


@pytest.mark.parametrize(
    "model", [*map(Forward, FORMS.values()), Lengths(None), plain(DictHead(32, 10))], ids=[*FORMS, "lengths", "head"]
)
def test_ordinary_forward_passes_are_cut(untrained, model):
    images, head = torch.rand(3, 1, 8, 8), list(model.children())[-1]
    features = model.body(images) if isinstance(model, Forward) else model[:5](images)
    victim = victim_of(untrained(model, 2))
    assert torch.allclose(victim.model.whole(images), F.linear(features, head.weight, head.bias), atol=1e-6)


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


def test_a_function_may_return_a_wrapped_model(config, tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch\nfrom torch import nn\ndef build():\n"
        "    return torch.compile(nn.DataParallel(nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.Linear(9, 10))))"
    )
    victim = victim_of(config(model={"name": f"{tmp_path / 'model.py'}:build", "server_layers": 1}))
    assert list(victim.model.server.state_dict()) == ["2.weight", "2.bias"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: torch.jit.script(plain()), "the model is TorchScript"),
        (lambda: plain(torch.jit.script(nn.Linear(32, 10))), "the layer 5 is TorchScript"),
        (lambda: torch.ao.quantization.quantize_dynamic(plain(), {nn.Linear}), "is quantised"),
        (lambda: plain(nn.LazyLinear(10)), "is lazy"),
        (lambda: plain(nn.Linear(32, 10), nn.Sigmoid()), "ends in a sigmoid"),
        (lambda: Forward(lambda self, x: self.head(self.body(x)).sigmoid().view(-1, 10)), "ends in a sigmoid"),
    ],
)
def test_an_unusable_form_is_refused_with_its_cause(untrained, build, message):
    with pytest.raises(splitaudit.InputError, match=message):
        splitaudit.cuts(untrained(build()))


class Hungry(nn.Module):
    def forward(self, x):
        return x + torch.empty(2**50).sum()


def test_a_model_too_large_for_the_machine_is_refused(config, untrained, monkeypatch):
    with pytest.raises(splitaudit.InputError, match="memory"):
        splitaudit.cuts(untrained(plain(Hungry(), nn.Linear(32, 10))))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**8))
    with pytest.raises(splitaudit.InputError, match=r"weights at model\.width = 8 would take about 2\.\d+ GB"):
        splitaudit.cuts(config(model={"name": "vgg11", "width": 8}))
    wide = nn.Sequential(nn.Conv2d(1, 4096, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4096, 10))
    with pytest.raises(splitaudit.InputError, match="activations of a batch of 512"):
        victim_of(untrained(wide, training={"batch_size": 512}))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_train_and_are_attacked(untrained, tmp_path, kind):
    def forward(self, x):
        return self.head(self.body[1](self.body[0](x[:, 0]))[0][:, -1])

    model = Forward(forward, nn.ModuleList([nn.Linear(8, 16), kind(16, 32, batch_first=True)]))
    results = run_in_threads(untrained(model, 2, attack=[PROBE]), tmp_path / "run")
    assert results.attacks[0].status == "done"
    first, last = (load_file(tmp_path / "run" / each) for each in ("server/initial.safetensors", "victim.safetensors"))
    assert not first["body.1.weight_hh_l0"].equal(last["body.1.weight_hh_l0"])

"""Frozen parts, wrappers, rebuilt weights and other ways in which users write their models."""

import math
from collections import namedtuple
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import splitaudit
from models import plain
from samples import Forward, victim_of

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::UserWarning")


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
        (torch.jit.ScriptModule, "the model is TorchScript"),
        (lambda: plain(torch.jit.ScriptModule()), "the layer 5 is TorchScript"),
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

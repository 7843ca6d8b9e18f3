"""The code that each cutter gives a half."""

import copy
import pickle

import cloudpickle
import numpy as np
import pytest
import torch
from torch import fx, nn

from splitaudit_core.models.cutting.blocks import BlockCutter
from splitaudit_core.models.cutting.graphs import GraphCutter
from splitaudit_core.models.cutting.split import cutter_for, split
from splitaudit_core.models.cutting.tracing import programs


class Traced(nn.Module):
    """Its layers have names that a GraphModule uses for itself."""

    def __init__(self, between=lambda self, x: x):
        super().__init__()
        self.meta, self.code, self.graph, self.between = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3), between
        self.register_buffer("scale", torch.full((4,), 2.0))

    def forward(self, x):
        return self.graph(self.between(self, self.code(self.meta(x))))


def frozen_view(self, x):
    with torch.no_grad():
        return x.view(-1, 3)


def test_only_a_model_that_is_no_list_of_blocks_is_traced(monkeypatch):
    assert isinstance(cutter_for(Traced()), GraphCutter)
    monkeypatch.delattr(fx.Tracer, "trace")
    cutter = cutter_for(nn.Sequential(nn.Flatten(), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 3)))
    assert isinstance(cutter, BlockCutter)
    assert [part[False].members for part in cutter.parts(1)] == [["0", "1", "2"], ["3"]]


def test_a_traced_model_is_sent_cut_and_copied_without_tracing_again(monkeypatch):
    programs(model := Traced())
    monkeypatch.delattr(fx.Tracer, "trace")
    whole, inputs = split(pickle.loads(cloudpickle.dumps(model)), 1).whole, torch.randn(3, 4)
    for each in (whole, copy.deepcopy(whole), pickle.loads(cloudpickle.dumps(whole))):
        assert each(inputs).equal(model(inputs))


@pytest.mark.parametrize(
    "between",
    [
        lambda self, x: x / np.sqrt(3),
        lambda self, x: (-2.0) ** x.mul(5).round(),
        lambda self, x: x.clamp(min=-float("inf"), max=0.1).to(torch.device("cpu"), torch.float32),
        lambda self, x: torch.cat([x[..., 2:], x[:, None, :2][:, 0]], dim=-1),
        lambda self, x: x.reshape(torch.Size([3, 4])) * torch.arange(4),
    ],
)
def test_constants_keep_their_values_in_generated_code(between):
    model, inputs = Traced(between), torch.randn(3, 4)
    assert split(model, 2).whole(inputs).equal(model(inputs))


def test_each_mode_runs_its_own_graph():
    model, inputs = Traced(lambda self, x: x * 3 if self.training else x), torch.randn(3, 4)
    whole = split(model, 1).whole
    assert not whole.train()(inputs).equal(whole.eval()(inputs))
    assert all(whole.train(mode)(inputs).equal(model.train(mode)(inputs)) for mode in (False, True))


def test_layers_and_tensors_are_looked_up_at_each_call():
    server, inputs = split(Traced(lambda self, x: x * self.scale), 2).server, torch.randn(3, 4)
    server.scale, server.code, server.graph = torch.tensor(5.0), nn.Identity(), nn.Identity()
    assert server(inputs).equal(inputs * 5)


def test_a_frozen_operation_that_fails_leaves_gradients_on():
    with pytest.raises(RuntimeError, match="invalid for input"):
        split(Traced(frozen_view), 1).client(torch.randn(2, 4))
    assert torch.is_grad_enabled()


def test_the_whole_keeps_every_kind_of_member_as_it_is():
    model = Traced(lambda self, x: x * self.fixed * self.unsaved)
    model.register_buffer("fixed", nn.Parameter(torch.ones(4)))
    model.register_buffer("unsaved", torch.ones(4), persistent=False)
    model.tied = model.unused = nn.Parameter(torch.ones(1))
    halves = split(model, 2)
    assert list(halves.whole.state_dict()) == list(model.state_dict())
    assert list(dict(halves.server.named_buffers())) == ["fixed", "unsaved"]
    assert "unsaved" not in halves.server.state_dict()

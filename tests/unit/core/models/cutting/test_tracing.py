"""Ordinary models, unedited."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import splitaudit
from networks import NETWORKS
from splitaudit_core.models.builtin.catalogue import BUILT_IN
from splitaudit_core.models.cutting.split import counted_layers, split


@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_every_cut_computes_what_the_model_does(name):
    model, images = NETWORKS[name]().eval(), torch.randn(2, 3, 32, 32)
    for parameter in model.parameters():
        parameter.add_(0.02 * torch.randn_like(parameter))  # Some heads start at zero.
    count = counted_layers(model)
    assert count >= 4
    for server_layers in range(1, count):
        halves = split(model, server_layers)
        halves.whole.eval()
        assert torch.allclose(halves.server(halves.client(images)), model(images), atol=1e-5)
        assert halves.whole.state_dict().keys() == model.state_dict().keys()


@pytest.mark.parametrize(
    ("name", "shape"),
    [("resnet18", (128, 16, 16)), ("resnet20", (32, 16, 16)), ("resnet32", (64, 8, 8)), ("mobilenetv2", (160, 4, 4))],
)
def test_built_in_networks_are_cut_where_the_paper_cuts_them(name, shape):
    assert split(BUILT_IN[name].build((3, 32, 32), 10, 1), 5).activation_shape((3, 32, 32)) == shape


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 8), nn.Linear(8, 10)

    def forward(self, images):
        hidden = self.first(images.flatten(1))
        return self.second(hidden if hidden.sum() > 0 else -hidden)


def test_a_model_that_cannot_be_cut_is_told_why(config):
    settings = config() | {"model": {"module": Branching()}}
    with pytest.raises(splitaudit.InputError, match="Branching"):
        splitaudit.cuts(settings)


def test_a_state_dict_from_data_parallel_loads_and_an_object_does_not(frozen, trained_weights, tmp_path):
    weights = load_file(trained_weights)
    torch.save({f"module.{name}": value for name, value in weights.items()}, tmp_path / "parallel.pth")
    run = splitaudit.prepare(frozen(model={"weights": str(tmp_path / "parallel.pth")}), tmp_path / "run")
    assert all(value.equal(weights[name]) for name, value in load_file(run / "server" / "initial.safetensors").items())
    torch.save(Branching(), tmp_path / "object.pth")
    with pytest.raises(splitaudit.InputError, match="state_dict"):
        splitaudit.prepare(frozen(model={"weights": str(tmp_path / "object.pth")}), tmp_path / "other")

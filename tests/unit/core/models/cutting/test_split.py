import torch
from torch import nn

from splitaudit_core.models.builtin.vgg import vgg11
from splitaudit_core.models.cutting.split import split

VGG_CUTS = {
    1: ("fc3", (512,)),
    2: ("fc2", (512,)),
    3: ("fc1", (512,)),
    4: ("conv8", (512, 2, 2)),
    5: ("conv7", (512, 2, 2)),
    6: ("conv6", (512, 4, 4)),
    7: ("conv5", (256, 4, 4)),
    8: ("conv4", (256, 8, 8)),
    9: ("conv3", (128, 8, 8)),
    10: ("conv2", (64, 16, 16)),
}


def test_vgg11_is_cut_where_the_paper_cuts_it():
    model = vgg11()
    for server_layers, (first, shape) in VGG_CUTS.items():
        halves = split(model, server_layers)
        assert (next(halves.server.named_children())[0], halves.activation_shape((3, 32, 32))) == (first, shape)
        assert [*halves.client.state_dict(), *halves.server.state_dict()] == list(model.state_dict())


def test_nested_sequences_and_shared_activations_are_cut_by_layer():
    relu = nn.ReLU()
    head = nn.Sequential(nn.Flatten(), nn.Linear(72, 8), relu, nn.Linear(8, 8), relu, nn.Linear(8, 3))
    model, images = nn.Sequential(nn.Sequential(nn.Conv2d(1, 2, 3), relu), head), torch.randn(5, 1, 8, 8)
    halves = split(model, 1)
    assert list(halves.server.state_dict()) == ["1.5.weight", "1.5.bias"]
    assert torch.equal(halves.server(halves.client(images)), model(images))


def test_normalisation_layers_do_not_count_towards_n():
    model = nn.Sequential(
        nn.Conv2d(1, 2, 1), nn.Conv2d(2, 2, 1), nn.LayerNorm([2, 4, 4]), nn.Flatten(), nn.Linear(32, 3)
    )
    assert next(split(model, 2).server.named_children())[0] == "1"

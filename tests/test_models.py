"""Cuts, and users' own models and weights."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import prune

import splitaudit
from splitaudit_core.models.architecture import build_split, pack_layout
from splitaudit_core.models.builtin.vgg import vgg11
from splitaudit_core.models.cutting.split import split
from splitaudit_core.parties import AttackerParty
from support import train_in_threads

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

PRETRAINED = """
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from own_blocks import Gate


class Flatten(nn.Module):
    def forward(self, maps):
        return maps.view(len(maps), -1)


def build():
    head = nn.Linear(144, 16), nn.BatchNorm1d(16), Gate(16), nn.Linear(16, 10)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), Flatten(), *head)
    if (weights := Path(__file__).with_name("trained.safetensors")).exists():
        model.load_state_dict(load_file(weights))
    return model
"""
OWN_BLOCKS = """
import torch


class Gate(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.ones(size))
        self.register_buffer("offset", torch.zeros(size))

    def forward(self, values):
        return (values * self.slope + self.offset).relu()
"""


def test_vgg11_is_cut_where_the_paper_cuts_it():
    model = vgg11()
    for server_layers, (first, shape) in VGG_CUTS.items():
        halves = split(model, server_layers)
        assert (next(halves.server.named_children())[0], halves.activation_shape((3, 32, 32))) == (first, shape)
        assert [*halves.client.state_dict(), *halves.server.state_dict()] == list(model.state_dict())


@pytest.mark.parametrize("size", [(8, 8), (28, 28), (40, 70)])
def test_vgg11_takes_any_image_size(size):
    assert vgg11(channels=1, classes=7, width=0.1)(torch.rand(2, 1, *size)).shape == (2, 7)


def test_nested_sequences_and_shared_activations_are_cut_by_layer():
    relu = nn.ReLU()
    head = nn.Sequential(nn.Flatten(), nn.Linear(72, 8), relu, nn.Linear(8, 8), relu, nn.Linear(8, 3))
    model, images = nn.Sequential(nn.Sequential(nn.Conv2d(1, 2, 3), relu), head), torch.randn(5, 1, 8, 8)
    halves = split(model, 1)
    assert list(halves.server.state_dict()) == ["1.5.weight", "1.5.bias"]
    assert torch.equal(halves.server(halves.client(images)), model(images))


def test_a_build_function_that_loads_weights_leaks_none_to_the_attacker(config, tmp_path):
    (tmp_path / "model.py").write_text(PRETRAINED)
    (tmp_path / "own_blocks.py").write_text(OWN_BLOCKS)
    settings = config(model={"name": f"{tmp_path / 'model.py'}:build", "server_layers": 2}, training={"epochs": 1})
    trained = train_in_threads(settings, tmp_path / "first")
    secret = {
        name: torch.rand(value.shape) + 2 if value.is_floating_point() else value for name, value in trained.items()
    }
    save_file(secret, tmp_path / "trained.safetensors")

    settings["training"]["epochs"] = 0
    run = splitaudit.prepare(settings | {"seed": 987654321, "attack": [{"name": "craft"}]}, tmp_path / "second")
    for name in ("model.py", "own_blocks.py", "trained.safetensors"):
        (tmp_path / name).unlink()
    folder = run / "attacker-craft"
    held = b"".join(path.read_bytes() for path in folder.iterdir())
    rebuilt = build_split(AttackerParty.read(folder).architecture, folder).whole.state_dict()

    assert sorted(path.name for path in folder.iterdir()) == ["layout.pickle", "party.json", "server.crt"]
    assert b"987654321" not in held
    for name, value in load_file(run / "server" / "initial.safetensors").items():
        assert torch.equal(value, secret[name])
        assert (rebuilt[name] != value).all()
        assert value.dim() == 0 or value.numpy().tobytes()[:16] not in held


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return nn.Linear(64, 10)", "each side needs at least one"),
        ("return 3", "returned int"),
        ("return missing", r"model\.py, line 3: NameError"),
        ("return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))", "the model has 1 layers"),
        (
            "return nn.Sequential(nn.Flatten(), nn.Linear(9, 9), nn.Linear(9, 10))",
            r"cannot take images shaped \(1, 8, 8\)",
        ),
        (
            "return nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.Linear(9, 4))",
            r"4 outputs, but data\.source has 10",
        ),
        (
            "return nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.Linear(9, 10), nn.Softmax(1))",
            "returns probabilities",
        ),
        ("return nn.Sequential(nn.Flatten(), tied := nn.Linear(64, 64), tied)", "both sides of that cut use"),
    ],
)
def test_an_unusable_model_is_explained(config, tmp_path, body, message):
    (tmp_path / "model.py").write_text(f"from torch import nn\ndef build():\n    {body}\n")
    with pytest.raises(splitaudit.InputError, match=message):
        splitaudit.prepare(
            config(model={"name": f"{tmp_path / 'model.py'}:build", "server_layers": 1}), tmp_path / "run"
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"4.bias": None}, r"it lacks 4\.bias"),
        ({"extra": torch.ones(1)}, "the model has no extra"),
        ({"4.bias": torch.ones(3)}, r"shapes differ for 4\.bias"),
        ({"4.bias": torch.full((10,), torch.nan)}, r"NaN or infinity in 4\.bias"),
    ],
)
def test_weights_that_do_not_fit_are_explained(frozen, trained_weights, tmp_path, change, message):
    weights = {name: value for name, value in (load_file(trained_weights) | change).items() if value is not None}
    save_file(weights, tmp_path / "weights.safetensors")
    with pytest.raises(splitaudit.InputError, match=message):
        splitaudit.prepare(frozen(model={"weights": str(tmp_path / "weights.safetensors")}), tmp_path / "run")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap", [nn.utils.spectral_norm, nn.utils.weight_norm, lambda layer: prune.identity(layer, "weight")]
)
def test_a_reparametrised_weight_stays_out_of_the_layout(wrap):
    layer = wrap(nn.Linear(8, 8))
    assert layer.weight.detach().numpy().tobytes()[:16] not in pack_layout(nn.Sequential(layer), [])


def test_weights_that_a_class_loads_from_a_global_stay_out_of_the_layout():
    trained = nn.Linear(8, 8).state_dict()

    class Head(nn.Linear):
        def __init__(self):
            super().__init__(8, 8)
            self.load_state_dict(trained)

    layout = pack_layout(nn.Sequential(Head()), [])
    assert [value.numpy().tobytes()[:16] in layout for value in trained.values()] == [False, False]


def test_normalisation_layers_do_not_count_towards_n():
    model = nn.Sequential(
        nn.Conv2d(1, 2, 1), nn.Conv2d(2, 2, 1), nn.LayerNorm([2, 4, 4]), nn.Flatten(), nn.Linear(32, 3)
    )
    assert next(split(model, 2).server.named_children())[0] == "1"


def test_classes_from_another_folder_travel_with_the_layout(config, tmp_path):
    (tmp_path / "own_blocks.py").write_text(OWN_BLOCKS)
    (model := tmp_path / "nested" / "model.py").parent.mkdir()
    model.write_text(f"import sys\nsys.path.append({str(tmp_path)!r})\n{PRETRAINED}")
    run = splitaudit.prepare(
        config(model={"name": f"{model}:build", "server_layers": 2}, attack=[{"name": "gm"}]), tmp_path / "run"
    )
    (tmp_path / "own_blocks.py").unlink()
    server = build_split(AttackerParty.read(run / "attacker-gm").architecture, run / "attacker-gm").server
    assert server(torch.rand(2, 144)).shape == (2, 10)

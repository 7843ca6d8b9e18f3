"""Models, images and files that tests in several folders share."""

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

import models
from models import plain
from splitaudit.config.inputs import Inputs
from splitaudit.config.loading import load_config
from splitaudit.victim.build import build_victim

PIXELS = {"mean": 0.0, "std": 1.0}
FORMULA = "=1+1<b>"  # A column's name, which must stay text.


class Prototypes(nn.Module):
    def __init__(self, *, detached=False):
        super().__init__()
        self.linear, self.detached = nn.Linear(32, 16), detached
        self.register_buffer("prototypes", torch.randn(10, 16))

    def forward(self, x):
        return F.linear(self.linear(x), self.prototypes.detach() if self.detached else self.prototypes)


def grey(number, size=(8, 6)):
    return Image.fromarray(np.random.default_rng(number).integers(0, 256, size, dtype=np.uint8))


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def victim_of(settings):
    return build_victim(config := load_config(settings), Inputs().dataset(config))


class Forward(nn.Module):
    def __init__(self, forward, body=None):
        super().__init__()
        self.body, self.head, self.function = body or plain()[:5], nn.Linear(32, 10), forward

    def forward(self, x):
        return self.function(self, x)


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


def in_place_method(values):
    values.relu_()  # Its result is dropped.
    return values


RELUS = {
    "layer": nn.ReLU,
    "in-place layer": lambda: nn.ReLU(inplace=True),
    "function": lambda: Applied(F.relu),
    "in-place function": lambda: Applied(lambda values: F.relu(values, inplace=True)),
    "torch": lambda: Applied(torch.relu),
    "in-place method": lambda: Applied(in_place_method),
    "clamp": lambda: Applied(lambda values: values.clamp(min=0)),
}


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


def network(*head, relu=nn.ReLU):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), relu(), nn.Flatten(), nn.Linear(512, 32), relu(), *head)


def public_file(path, classes):
    model = models.small()
    model[4] = torch.nn.Linear(32, classes)
    save_file({f"module.{name}": value for name, value in model.state_dict().items()}, path)
    return model.state_dict()


def subset(inputs, path, rows):
    arrays = dict(np.load(inputs / "digits.npz"))
    np.savez(path, **arrays | {"x_train": arrays["x_train"][:rows], "y_train": arrays["y_train"][:rows]})
    return str(path)


def customers(rows=2000):
    random = np.random.default_rng(0)
    age, pay = random.integers(18, 80, rows), random.lognormal(10, 0.5, rows).round(2)
    plan, region = (
        random.choice(["basic", "plus", "pro"], rows),
        random.choice(["east", "north", "south", "west"], rows),
    )
    leaves = (age - 50) / 18 - (pay - 25_000) / 13_000 + 1.5 * (plan == "basic") - (region == "east") > 1.3
    ages = np.where(random.random(rows) < 0.03, "", age.astype(str))
    return [
        ["age", "pay", "plan", FORMULA, "label"],
        *zip(ages, pay.astype(str), plan, region, np.where(leaves, "left", "stayed"), strict=True),
    ]


def tones(rows=900):
    """Three pitches, on channels whose ranges differ a thousandfold."""
    random = np.random.default_rng(0)
    labels, time = np.arange(rows) % 3, np.linspace(0, 2 * np.pi, 32)
    waves = np.sin((1 + labels[:, None, None]) * time + random.uniform(0, 2, (rows, 2, 1)))
    return (waves + 0.3 * random.normal(size=waves.shape)) * np.array([[0.05], [50]]) + 3, labels

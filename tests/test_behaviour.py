"""A model's identity follows the function that it computes, and nothing else."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from models import plain
from splitaudit.victim.behaviour import behaviour_of

IMAGES = torch.randn(2, 1, 8, 8, generator=torch.Generator().manual_seed(0))
SOURCE = """
import random
from pathlib import Path

import torch
from torch import nn


class Head(nn.Linear):
    def forward(self, x):
        if self.kind in {"a", "b", "c"} and self.path and (not self.training or random.random() < 0.5):
            x = x * x.abs().mean().item()
        return super().forward(x)


def build():
    head = Head(9, 10)
    head.kind, head.path = "a", Path(__file__)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.Dropout(), head)
"""
DESCRIBE = """
import sys, torch
from splitaudit.config.loading import load_config
from splitaudit.config.inputs import Inputs
from splitaudit.victim.build import build_victim
torch.set_num_threads(int(sys.argv[3]))
config = load_config({"data": {"source": sys.argv[1]}, "model": {"name": sys.argv[2], "server_layers": 1}})
print(build_victim(config, Inputs().dataset(config)).behaviour.hex())
"""


def with_forward(body, **attributes):
    """As a notebook's cell defines it."""
    scope = {"torch": torch, "__name__": "__main__", "LIMIT": attributes.get("limit")}
    exec(f"class Layer(torch.nn.Module):\n    def forward(self, x):\n        return {body}", scope)
    vars(layer := scope["Layer"]()).update(attributes)
    return layer


@pytest.mark.parametrize(
    ("layer", "first", "second"),
    [
        (with_forward, "x", "x.sigmoid()"),
        (with_forward, "x", "x.detach()"),
        (with_forward, "x / 2 if x.max() > 1e9 else x", "x / 3 if x.max() > 1e9 else x"),
        (lambda limit: with_forward("x / LIMIT if x.max() > 1e9 else x", limit=limit), 2, 3),
        (lambda scale: with_forward("x * self.scale", scale=scale), 1.0, 1.0000001),
        (lambda scale: with_forward("x * self.scale", scale=torch.full((32,), scale)), 1.0, 2.0),
        (lambda name: with_forward("getattr(x, self.name)()", name=name), "relu", "tanh"),
        (nn.Dropout, 0.1, 0.2),
        (nn.GELU, "none", "tanh"),
        (lambda momentum: nn.BatchNorm1d(32, momentum=momentum), 0.1, 0.2),
    ],
)
def test_it_changes_with_the_function_and_not_with_the_weights(layer, first, second):
    one, again, other = (behaviour_of(plain(layer(each), nn.Linear(32, 10)), IMAGES) for each in (first, first, second))
    assert one == again != other


def test_it_is_the_same_in_another_process_and_folder(inputs, tmp_path):
    found = set()
    for number in "12":
        (path := tmp_path / number / "model.py").parent.mkdir()
        path.write_text(SOURCE)
        arguments = [sys.executable, "-c", DESCRIBE, inputs / "digits.npz", f"{path}:build", number]
        found.add(subprocess.check_output(arguments, env=os.environ | {"PYTHONHASHSEED": number}).strip())
    assert [len(each) for each in found] == [64]

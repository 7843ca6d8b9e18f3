"""A model's identity owes nothing to the process that works it out."""

import os
import subprocess
import sys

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


def test_it_is_the_same_in_another_process_and_folder(inputs, tmp_path):
    found = set()
    for number in "12":
        (path := tmp_path / number / "model.py").parent.mkdir()
        path.write_text(SOURCE)
        arguments = [sys.executable, "-c", DESCRIBE, inputs / "digits.npz", f"{path}:build", number]
        found.add(subprocess.check_output(arguments, env=os.environ | {"PYTHONHASHSEED": number}).strip())
    assert [len(each) for each in found] == [64]

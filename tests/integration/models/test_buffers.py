"""Attacks on a model whose buffers are secret."""

import torch

from models import plain, trained
from samples import PIXELS, Prototypes
from support import attack_in_threads


def test_unknown_prototypes_protect_nothing(config, inputs, tmp_path):
    torch.manual_seed(0)
    model = {"module": trained(plain(Prototypes()), inputs), "server_layers": 1}
    settings = config(data=PIXELS, attack=[{"name": "probe", "queries": 5000}]) | {"model": model}
    assert attack_in_threads(settings, tmp_path)["probe"].fidelity > 0.95

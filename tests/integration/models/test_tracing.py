"""Attacks on ordinary models, unedited."""

import pytest
import torch

from networks import NETWORKS
from support import attack_in_threads


@pytest.mark.parametrize("name", ["torchvision vit", "timm vit", "torchvision mobilenet"])
def test_a_traced_model_can_be_probed(config, tmp_path, name):
    settings = config(
        data={"size": 32, "channels": 3, "test_images": 20},
        attack=[{"name": "probe", "queries": 40, "synthesis_steps": 1, "fit": {"steps": 2}}],
    )
    model = NETWORKS[name]()
    for parameter in model.parameters():
        parameter.detach().add_(0.05 * torch.randn_like(parameter))
    probe = attack_in_threads(settings | {"model": {"module": model, "server_layers": 3}}, tmp_path)["probe"]
    assert (probe.status, probe.queries) == ("done", 40), probe.error

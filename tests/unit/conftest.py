import pytest
import torch
from safetensors.torch import save_file

import models


@pytest.fixture(scope="session")
def trained_weights(inputs, tmp_path_factory):
    """The small network, trained in one piece so that no party has to start."""
    images, _ = models.digits(inputs)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = models.trained(models.small(), inputs, images.mean(), images.std(), steps=60)
    save_file(model.state_dict(), path := tmp_path_factory.mktemp("trained") / "victim.safetensors")
    return path

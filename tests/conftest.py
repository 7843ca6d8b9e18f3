import hypothesis
import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from support import MODELS, tiny_config

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("long") is None)


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """A folder with 8x8 digits as digits.npz, and the test models as models.py."""
    folder = tmp_path_factory.mktemp("inputs")
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.images[order] * 255 / 16).round().astype(np.uint8), digits.target[order]
    np.savez(
        folder / "digits.npz", x_train=images[:1440], y_train=labels[:1440], x_test=images[1440:], y_test=labels[1440:]
    )
    (folder / "models.py").write_bytes(MODELS.read_bytes())
    return folder


@pytest.fixture
def config(inputs):
    """Makes a config for a small network on 8x8 digits. Keyword arguments update its tables."""
    return lambda **tables: tiny_config(inputs, **tables)


@pytest.fixture
def frozen(config, trained_weights):
    """Makes a config in which these attacks face the trained network, which each folder's conftest.py supplies."""

    def make(*attacks, model=None, **tables):
        return config(model={"weights": str(trained_weights), **(model or {})}, attack=list(attacks), **tables)

    return make


@pytest.fixture
def untrained(config):
    """Makes a config that trains this module for one epoch."""

    def make(model, server_layers=1, **tables):
        training = {"clients": 1, "epochs": 1, "batch_size": 64} | tables.pop("training", {})
        table = {"module": model, "trained": False, "server_layers": server_layers}
        return config(training=training, **tables) | {"model": table}

    return make

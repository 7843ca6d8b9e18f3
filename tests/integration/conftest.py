import pytest

import splitaudit
from support import tiny_config


@pytest.fixture(scope="session")
def trained_weights(inputs, tmp_path_factory):
    """The small network, trained by three client processes."""
    out = tmp_path_factory.mktemp("trained") / "run"
    results = splitaudit.run(tiny_config(inputs, training={"epochs": 8}), out, progress=False)
    assert results.victim.accuracy > 0.9
    return out / "victim.safetensors"

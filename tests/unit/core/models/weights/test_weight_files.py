"""Checkpoints as users save them."""

import argparse
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from models import plain
from splitaudit import InputError
from splitaudit_core.models.weights.loading import load_weights, read_weights, without_wrappers
from support import identical


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def loaded(path, model):
    load_weights(model, without_wrappers(read_weights(path), model), path)
    return model.state_dict()


CHECKPOINTS = {
    "alone": lambda state: state,
    "lightning": lambda state: {
        "state_dict": prefixed("model.", state) | {"class_weights": torch.ones(10)},
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.9)}},
        "hyper_parameters": {"folder": Path("data"), "weights": torch.ones(10)},
    },
    "loss beside the layers": lambda state: state | {"criterion.weight": torch.ones(10)},
    "settings": lambda state: {"model": state, "args": argparse.Namespace(rate=0.1), "rng": torch.get_rng_state()},
    "numpy": lambda state: {"net": state, "best": np.float64(0.9), "epoch": np.int32(3), "curve": np.arange(3.0)},
    "nested": lambda state: {"model": {"state_dict": state}, "optimizer": {"state": {0: {"mean": torch.ones(2, 2)}}}},
    "flat": lambda state: state | {"epoch": 3},
    "wrapped": lambda state: prefixed("_orig_mod.module.", state),
    "wrapped inside": lambda state: {name.replace("3.", "3.module."): value for name, value in state.items()},
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_checkpoint_with_one_model_loads(tmp_path, kind):
    state = dict(plain().state_dict())
    torch.save(CHECKPOINTS[kind](state), path := tmp_path / "a.safetensors")
    assert identical(loaded(path, plain()), state)


def test_a_checkpoint_from_before_pytorch_1_6_loads_once_it_is_saved_as_advised(tmp_path):
    torch.save(state := plain().state_dict(), old := tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match=r"PyTorch 1\.6.* save it again"):
        read_weights(old)
    torch.save(torch.load(old, weights_only=False), new := tmp_path / "new.pth")
    assert identical(loaded(new, plain()), state)


def test_tied_weights_load_from_safetensors_under_any_ending(tmp_path):
    def tied():
        first, second = nn.Linear(32, 32), nn.Linear(32, 32)
        second.weight = first.weight
        return plain(first, second, nn.Linear(32, 10))

    save_model(model := tied(), path := tmp_path / "tied.pth")
    assert identical(loaded(path, tied()), model.state_dict())


def test_a_file_with_two_models_is_refused(tmp_path):
    first, second = plain().state_dict(), plain().state_dict()
    torch.save({"model": first, "ema": second}, tmp_path / "apart.pth")
    save_file(prefixed("model.", first) | prefixed("ema.", second), tmp_path / "together.safetensors")
    for name in ("apart.pth", "together.safetensors"):
        with pytest.raises(InputError, match=r"several .*ema"):
            loaded(tmp_path / name, plain())


def test_no_object_is_unpickled(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save({"model": plain().state_dict(), "args": argparse.Namespace(x=Touch())}, tmp_path / "object.pth")
    with pytest.raises(InputError, match=r"holds \w*\.?open"):
        read_weights(tmp_path / "object.pth")
    assert not (tmp_path / "touched").exists()


@pytest.mark.filterwarnings("ignore")
def test_a_file_without_plain_weights_is_explained(tmp_path):
    torch.save({}, tmp_path / "TorchScript")
    with zipfile.ZipFile(tmp_path / "TorchScript", "a") as archive:  # torch no longer writes one, and knows it by this.
        archive.writestr(archive.namelist()[0].replace("data.pkl", "constants.pkl"), b"")
    torch.save(torch.ao.quantization.quantize_dynamic(plain(), {nn.Linear}).state_dict(), tmp_path / "quantised")
    (tmp_path / "empty").touch()
    for name, message in {"TorchScript": "a TorchScript", "quantised": "holds quantised", "empty": "is empty"}.items():
        with pytest.raises(InputError, match=message):
            read_weights(tmp_path / name)

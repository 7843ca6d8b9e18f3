"""Loading weights into a model, and wiping them from one."""

import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from splitaudit_core.engine import all_finite
from splitaudit_core.errors import InputError
from splitaudit_core.files import Weights, read_tensors

TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".tar", ".th", ".pkl")


def read_weights(path: Path) -> Weights:
    """From safetensors, or from a state dict that torch saved, alone or within a checkpoint. No object is unpickled."""
    if path.suffix.lower() not in TORCH_SUFFIXES:
        weights: Any = read_tensors(path)
    else:
        try:
            weights = torch.load(path, "cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise InputError(
                f"{path} is not a plain state dict, and loading Python objects could run code. "
                "Save it with torch.save(model.state_dict(), path)"
            ) from None
        except (OSError, RuntimeError, EOFError, LookupError, ValueError) as error:
            raise InputError(f"cannot read {path}: {error or 'it is empty'}") from None
    if not _is_state(weights):
        found = [key for key, value in weights.items() if _is_state(value)] if isinstance(weights, dict) else []
        if len(found) != 1:
            held = f"several state dicts ({_some(map(str, found))})" if found else "no state dict"
            raise InputError(f"{path} holds {held}: save the model's own, with torch.save(model.state_dict(), path)")
        weights = weights[found[0]]
    return dict(weights)


def _is_state(value: object) -> bool:
    return isinstance(value, dict) and bool(value) and all(isinstance(each, Tensor) for each in value.values())


def without_wrappers(weights: Weights, model: nn.Module) -> Weights:
    """DataParallel, torch.compile and training frameworks put a prefix of their own before every name."""
    expected, stripped = model.state_dict().keys(), weights
    while not expected & stripped.keys():
        if len({name.partition(".")[0] for name in stripped}) > 1 or not all("." in name for name in stripped):
            return weights
        stripped = {name.partition(".")[2]: value for name, value in stripped.items()}
    return stripped


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    """Load every weight, or say what in `source` does not fit."""
    expected = model.state_dict()
    # BatchNorm's step counters change no output, and many exporters leave them out.
    counters = {name: value for name, value in expected.items() if name.endswith("num_batches_tracked")}
    weights = {**counters, **weights}
    problems = {
        "it lacks": [name for name in expected if name not in weights],
        "the model has no": [name for name in weights if name not in expected],
        "shapes differ for": [
            f"{name} ({tuple(weights[name].shape)}, and {tuple(value.shape)} in the model)"
            for name, value in expected.items()
            if name in weights and name not in counters and weights[name].shape != value.shape
        ],
        "NaN or infinity in": [name for name, value in weights.items() if not all_finite(value)],
    }
    if found := [f"{problem} {_some(names)}" for problem, names in problems.items() if names]:
        raise InputError(f"{source} does not fit the model: {'; '.join(found)}")
    model.load_state_dict(weights)


@torch.no_grad()
def reset_weights(model: nn.Module) -> None:
    """Give every parameter, and BatchNorm's statistics, a fresh value that owes nothing to the old one."""
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            nn.init.xavier_uniform_(parameter)
        else:
            parameter.fill_(0 if "bias" in name.rpartition(".")[2] else 1)
    # Where a layer knows how to start, that replaces the neutral values above.
    for layer in model.modules():
        if callable(reset := getattr(layer, "reset_parameters", None)):
            reset()


def own_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Saved buffers that no layer knows how to reset: learned values or constants, with no way to tell which."""
    return {
        name: tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
        if not isinstance(tensor, nn.Parameter)
        and not hasattr(model.get_submodule(name.rpartition(".")[0]), "reset_parameters")
    }


def _some(names: Iterable[str], shown: int = 3) -> str:
    names = list(names)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")

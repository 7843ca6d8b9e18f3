"""Finding the weights in a file that a user saved."""

import pickle
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from splitaudit_core.errors import InputError
from splitaudit_core.runtime.files import Weights, read_tensors

SAVE_THE_STATE = "torch.save(model.state_dict(), path)"
BEFORE_TORCH_1_6 = b"\x80\x02\x8a\n"  # Such a file starts with a pickled magic number.
# What often lies beside a state dict in a checkpoint.
IGNORED_CLASSES = (
    "argparse.Namespace",
    "types.SimpleNamespace",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{module}.{system}Path" for module in ("pathlib", "pathlib._local") for system in ("Posix", "Windows")),
)


class _Ignored:
    """Stands in for an object in a checkpoint, so that none of its own code runs."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_weights(path: Path) -> Weights:
    """From safetensors, or from a state dict that torch saved, alone or within a checkpoint. No object is unpickled."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not start:
        raise InputError(f"{path} is empty")
    if start.startswith(BEFORE_TORCH_1_6):
        raise InputError(
            f"{path} has the format from before PyTorch 1.6, which torch cannot read without running its code. "
            "If you trust it, save it again: torch.save(torch.load(path, weights_only=False), new_path)"
        )
    is_safetensors = start[8:] == b"{"  # The length of its header, and then JSON.
    content = read_tensors(path) if is_safetensors else _read_checkpoint(path)
    if len(found := _states(content)) != 1:
        held = f"several state dicts ({some(found)})" if found else "no state dict"
        raise InputError(f"{path} holds {held}: save the model's own, with {SAVE_THE_STATE}")
    (weights,) = found.values()
    if any(value.is_quantized for value in weights.values()):
        raise InputError(
            f"{path} holds quantised weights, which have no gradients: give those from before quantisation"
        )
    return weights


def _read_checkpoint(path: Path) -> Any:
    try:
        # From an open file, as torch would go by the ending of a path.
        with path.open("rb") as file, torch.serialization.safe_globals([(_Ignored, name) for name in IGNORED_CLASSES]):
            return torch.load(file, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        problem = (
            f"holds {named[1]}, and loading Python objects could run code" if named else "is not a plain state dict"
        )
        raise InputError(f"{path} {problem}. Save the weights alone, with {SAVE_THE_STATE}") from None
    except Exception as error:  # A damaged file can fail anywhere in torch's reader.
        if "TorchScript" in str(error):
            raise InputError(f"{path} is a TorchScript model: save its weights, with {SAVE_THE_STATE}") from None
        raise InputError(f"cannot read {path} as safetensors or a torch file: {error}") from None


def _states(content: object, place: str = "", depth: int = 3) -> dict[str, Weights]:
    """The state dicts in a checkpoint, by the keys that lead to them."""
    if not isinstance(content, dict) or not depth:
        return {}
    tensors = {name: value for name, value in content.items() if isinstance(name, str) and isinstance(value, Tensor)}
    for name, value in content.items():
        if isinstance(value, tuple) and str(name).endswith("_packed_params"):  # A quantised layer's weight and bias.
            tensors[name] = value[0]
    if tensors and len(tensors) == len(content):
        return {place: tensors}
    found: dict[str, Weights] = {}
    for key, value in content.items():
        if isinstance(key, str) and not key.startswith(("optim", "callbacks", "loops")):
            found |= _states(value, f"{place}.{key}".lstrip("."), depth - 1)
    # Tensors may lie among an epoch's number and the like, but a lone score or generator state is no model.
    found = found or ({place: tensors} if any(value.dim() > 1 for value in tensors.values()) else {})
    with_matrices = {key: state for key, state in found.items() if any(value.dim() > 1 for value in state.values())}
    return with_matrices or found


def some(names: Iterable[str], shown: int = 3) -> str:
    names = list(names)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")

"""Loading weights into a model, and wiping them from one."""

import re
from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from splitaudit_core.errors import InputError
from splitaudit_core.models.torch_internals import COMPILED_CHILD
from splitaudit_core.models.weights.files import SAVE_THE_STATE, some
from splitaudit_core.models.weights.files import read_weights as read_weights
from splitaudit_core.runtime.compute import all_finite
from splitaudit_core.runtime.files import Weights

STARTS = "_splitaudit_starts"  # On a model: the first values that its code gives to some tensors, by name.
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
WRAPPER_NAMES = {"module", COMPILED_CHILD}
NOT_THE_MODEL = re.compile(r"[^.]*(loss|criterion|metric)[^.]*\.")


def without_wrappers(weights: Weights, model: nn.Module) -> Weights:
    """Under the model's own names. Wrappers and frameworks add to those, and save their losses' weights too."""
    expected = model.state_dict(keep_vars=True)
    own_names = {_plain(name): name for name in expected}
    plain = {_plain(name): value for name, value in weights.items()}
    matches = Counter({"": 0})
    for name in plain:
        starts = (0, *(dot.end() for dot in re.finditer(r"\.", name)))
        matches.update(name[:start] for start in starts if name[start:] in own_names)
    prefix, *rivals = (each for each, count in matches.items() if count == max(matches.values()))
    shared = [name for name in own_names if all(each + name in plain for each in (prefix, *rivals))]
    if prefix and any(not plain[prefix + name].equal(plain[each + name]) for each in rivals for name in shared):
        raise InputError(
            f"the weights hold several models ({some(each[:-1] for each in (prefix, *rivals))}): "
            f"save the one to attack, with {SAVE_THE_STATE}"
        )
    inside = {name.removeprefix(prefix): value for name, value in plain.items() if name.startswith(prefix)}
    kept = {name: value for name, value in inside.items() if name in own_names or not NOT_THE_MODEL.match(name)}
    return _with_ties({own_names.get(name, name): value for name, value in kept.items()}, expected)


def _plain(name: str) -> str:
    *layers, last = name.split(".")
    return ".".join([*(layer for layer in layers if layer not in WRAPPER_NAMES), last])


def _with_ties(weights: Weights, expected: Mapping[str, Tensor]) -> Weights:
    """safetensors keeps a tied tensor under only one of its names."""
    by_tensor = {id(expected[name]): value for name, value in weights.items() if name in expected}
    return {name: by_tensor[id(tensor)] for name, tensor in expected.items() if id(tensor) in by_tensor} | weights


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    """Load every weight, or say what in `source` does not fit."""
    expected = model.state_dict()
    # BatchNorm's step counters change no output, and many exporters leave them out.
    counters = {name: value for name, value in expected.items() if name.endswith("num_batches_tracked")}
    weights = {**counters, **weights}
    masks = {name for name, value in own_buffers(model).items() if is_additive_mask(value)}
    problems = {
        "it lacks": [name for name in expected if name not in weights],
        "the model has no": [name for name in weights if name not in expected],
        "shapes differ for": [
            f"{name} ({tuple(weights[name].shape)}, and {tuple(value.shape)} in the model)"
            for name, value in expected.items()
            if name in weights and name not in counters and weights[name].shape != value.shape
        ],
        "NaN or infinity in": [name for name, value in weights.items() if not all_finite(value) and name not in masks],
    }
    if found := [f"{problem} {some(names)}" for problem, names in problems.items() if names]:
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
    state = model.state_dict()
    for name, start in vars(model).get(STARTS, {}).items():
        state[name].copy_(start)
    # Where a layer knows how to start, that replaces the values above.
    for layer in model.modules():
        if callable(reset := getattr(layer, "reset_parameters", None)):
            reset()


def own_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Saved buffers other than the statistics of torch's normalisation layers."""
    return {
        name: tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
        if not isinstance(tensor, nn.Parameter)
        and not (_keeps_statistics(owner(model, name)[0]) and name.endswith(STATISTICS))
    }


def _keeps_statistics(layer: nn.Module) -> bool:
    """By what it offers, since users also subclass the private base of BatchNorm and InstanceNorm directly."""
    return hasattr(layer, "track_running_stats") and hasattr(layer, "reset_running_stats")


def owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The layer that holds a tensor, and its name there."""
    path, _, key = name.rpartition(".")
    return model.get_submodule(path), key


def is_additive_mask(buffer: Tensor) -> bool:
    return bool(buffer.isneginf().any())

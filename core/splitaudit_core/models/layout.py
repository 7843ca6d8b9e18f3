"""Handing a model's layout to a party without its weights.

A user's `build()` may load trained weights, so no party ever calls it. They get the layers that it returned, wiped, in
a file inside their own folders.
"""

import copy
import io
import pickle
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import cast

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from splitaudit_core.errors import InputError
from splitaudit_core.models.copies import copying
from splitaudit_core.models.weights.buffers import guessed_start
from splitaudit_core.models.weights.loading import STARTS, own_buffers, reset_weights
from splitaudit_core.models.weights.reparametrised import align_factors, parametrised_shell, rebuilt_weights
from splitaudit_core.runtime.files import Weights, snapshot

# Layouts name the modules of their classes, and these have moved since earlier releases wrote theirs.
MOVED = {
    f"splitaudit_core.models.{name}": f"splitaudit_core.models.{folder}.{name}"
    for folder, names in {
        "builtin": ("mobilenet", "resnet", "vgg"),
        "cutting": ("program",),
        "weights": ("reparametrised",),
    }.items()
    for name in names
}


@dataclass(frozen=True)
class KnownValues:
    """What a layout says of a model's tensors beyond their shapes, by their names in the state dict."""

    constants: Weights = field(default_factory=dict)  # Buffers that are part of the architecture.
    starts: Weights = field(default_factory=dict)  # First values of what is learned.


def pack_layout(model: nn.Module, user_modules: Sequence[ModuleType], known: KnownValues | None = None) -> bytes:
    """Serialise a model's layers, and any classes from `user_modules`, with every weight left out."""
    known, state = known or KnownValues(), model.state_dict(keep_vars=True)
    # A table of indices is always part of the layout.
    constants = {name: value for name, value in own_buffers(model).items() if not value.is_floating_point()}
    constants = snapshot(constants | known.constants)
    blanks: dict[int, object] = {id(value): torch.zeros_like(value) for value in rebuilt_weights(model)}
    for name, tensor in state.items():
        blank = constants[name] if name in constants else torch.empty_like(tensor, device="meta")
        blanks[id(tensor)] = nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank
    weights = [value.detach() for name, value in state.items() if name not in constants and name not in known.starts]
    with copying(), _by_value(user_modules):
        wiped = copy.deepcopy(model, blanks)
        vars(wiped)[STARTS] = starts = snapshot(known.starts)
        _WeightlessPickler(layout := io.BytesIO(), weights, [*constants.values(), *starts.values()]).dump(wiped)
    return _python_version() + b"\n" + layout.getvalue()


@torch.no_grad()
def unpack_layout(path: Path) -> tuple[nn.Module, set[str]]:
    """The model with fresh weights, and the names of the buffers whose values were left out."""
    if version := other_python(packed := path.read_bytes()):
        raise InputError(
            f"{path} holds layers compiled for Python {version}, and every party needs the same minor version. "
            "`splitaudit score` and `splitaudit run --resume` build a whole run's layers again for this one"
        )
    model = _LayoutUnpickler(io.BytesIO(packed.partition(b"\n")[2])).load()
    buffers = own_buffers(model)
    unknown = {name for name, value in buffers.items() if value.is_meta and value.is_floating_point()}
    constants = {name: value.clone() for name, value in buffers.items() if not value.is_meta}
    for layer in (each for each in model.modules() if isinstance(each, nn.RNNBase)):
        for name, parameter in list(layer.named_parameters(recurse=False)):  # Its weak references forbid a swap.
            setattr(layer, name, nn.Parameter(torch.ones_like(parameter, device="cpu"), parameter.requires_grad))
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_meta:  # Swapping in place keeps tied weights tied.
            storage = torch.full_like(tensor, tensor.is_floating_point(), device="cpu")  # Scales 1, counters 0.
            storage = guessed_start(name, storage) if name in unknown else storage
            is_parameter = isinstance(tensor, nn.Parameter)
            torch.utils.swap_tensors(tensor, nn.Parameter(storage, tensor.requires_grad) if is_parameter else storage)
    reset_weights(model)
    align_factors(model)
    for name, value in constants.items():  # A layer's own reset may have drawn them again.
        model.get_buffer(name).copy_(value)
    return model, unknown


def other_python(packed: bytes) -> str | None:
    """The version that compiled a layout's own classes, if it has any and this Python cannot run them."""
    version, _, layout = packed.partition(b"\n")
    return version.decode() if version != _python_version() and b"cloudpickle" in layout else None


@contextmanager
def _by_value(modules: Sequence[ModuleType]) -> Iterator[None]:
    """cloudpickle looks for them among the imported modules, where a user's files do not stay."""
    absent = {module.__name__: module for module in modules if module.__name__ not in sys.modules}
    sys.modules.update(absent)
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
        for name in absent:
            del sys.modules[name]


class _WeightlessPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A user's class travels with the globals that it names, and those may be the weights that it loaded."""

    def __init__(self, file: io.BytesIO, weights: Collection[Tensor], known: Collection[Tensor]) -> None:
        super().__init__(file)
        self._weights = [tensor for tensor in weights if tensor.numel() > 1 and tensor.min() < tensor.max()]
        self._known = set(map(id, known))

    def reducer_override(self, value: object) -> object:
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):  # torch refuses to pickle these.
            names = list(cast(nn.ModuleDict, value.parametrizations))
            return parametrised_shell, (parametrize.type_before_parametrizations(value), names), vars(value)
        if (
            isinstance(value, Tensor)
            and not (value.is_meta or id(value) in self._known)
            and any(each.shape == value.shape and each.equal(value.to(each)) for each in self._weights)
        ):
            return torch.zeros, (tuple(value.shape),)
        return super().reducer_override(value)


class _LayoutUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        return super().find_class(MOVED.get(module, module), name)


def _python_version() -> bytes:
    return b"%d.%d" % sys.version_info[:2]

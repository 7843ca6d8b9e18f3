"""Handing a model's layout to a party without its weights.

A user's `build()` may load trained weights, so only `prepare` ever calls it. The parties get the layers that it
returned, wiped, in a file inside their own folders.
"""

import copy
import io
import pickle
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType

import cloudpickle
import torch
from torch import Tensor, nn

from splitaudit_core.defences import AnyDefence, Defence
from splitaudit_core.engine import Engine
from splitaudit_core.errors import InputError
from splitaudit_core.models.mobilenet import mobilenet_v2
from splitaudit_core.models.resnet import resnet
from splitaudit_core.models.split import SplitModel, split
from splitaudit_core.models.vgg import EXTRA_LAYERS, Variant, vgg11
from splitaudit_core.models.weights import own_buffers, reset_weights
from splitaudit_core.settings import ImageFormat, Settings

BUILT_IN: dict[str, Callable[..., nn.Module]] = {
    "vgg11": vgg11,
    "resnet18": partial(resnet, (64, 128, 256, 512), 2, projection=True),
    "resnet20": partial(resnet, (16, 32, 64), 3, projection=False),
    "resnet32": partial(resnet, (16, 32, 64), 5, projection=False),
    "mobilenetv2": mobilenet_v2,
}
LAYOUT = "layout.pickle"


class Architecture(Settings):
    """What every party knows: the model's layout, its cut and its defences. A user's own layout is in a file."""

    name: str
    width: float
    server_layers: int
    classes: int
    images: ImageFormat
    defences: tuple[AnyDefence, ...] = ()


def build_split(
    architecture: Architecture, folder: Path, engine: Engine | None = None, variant: Variant = "same"
) -> SplitModel:
    """The model of a party's folder, cut, with random weights. Without an engine it stays on the CPU."""
    if builder := BUILT_IN.get(architecture.name):
        if variant != "same":
            builder = partial(builder, variant=variant, varied_layers=architecture.server_layers)
        model = builder(channels=architecture.images.shape[0], classes=architecture.classes, width=architecture.width)
    else:
        model = _unpack_layout(folder / LAYOUT)
    halves = split(engine.place(model) if engine else model, architecture.server_layers + EXTRA_LAYERS.get(variant, 0))
    add_defences(halves, architecture.defences, architecture.images.shape)
    return halves


def build_surrogate(architecture: Architecture, folder: Path, engine: Engine, variant: Variant) -> SplitModel:
    """An attacker's model, before it is fitted."""
    return build_split(architecture, folder, engine, variant)


def add_defences(model: SplitModel, defences: Sequence[Defence], image_shape: tuple[int, ...]) -> None:
    for defence in defences:
        if defence.on_client and (layers := defence.layers(model.activation_shape(image_shape))):
            model.insert(defence.label, *layers)


def pack_layout(model: nn.Module, user_modules: Sequence[ModuleType]) -> bytes:
    """Serialise a model's layers, and any classes from `user_modules`, with every weight left out."""
    blanks: dict[int, object] = {}
    for tensor in model.state_dict(keep_vars=True).values():
        if isinstance(tensor, nn.Parameter):
            blanks[id(tensor)] = nn.Parameter(torch.empty_like(tensor, device="meta"), tensor.requires_grad)
        elif tensor.is_floating_point() or tensor.dim() == 0:  # A table of indices is part of the layout.
            blanks[id(tensor)] = torch.empty_like(tensor, device="meta")
    for layer in model.modules():
        for name, value in vars(layer).items():
            # Pruning, spectral norm and weight norm leave a copy of the weight that they rebuild at each call.
            if isinstance(value, Tensor) and {f"{name}_orig", f"{name}_v"} & layer._parameters.keys():
                blanks[id(value)] = torch.zeros_like(value)
    for module in user_modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        _WeightlessPickler(layout := io.BytesIO(), model).dump(copy.deepcopy(model, blanks))
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise InputError(f"model.name: the model cannot be copied to other processes: {error}") from None
    finally:
        for module in user_modules:
            cloudpickle.unregister_pickle_by_value(module)
    return _python_version() + b"\n" + layout.getvalue()


class _WeightlessPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A user's class travels with the globals that it names, and those may be the weights that it loaded."""

    def __init__(self, file: io.BytesIO, model: nn.Module) -> None:
        super().__init__(file)
        constants = own_buffers(model)
        weights = (tensor for name, tensor in model.state_dict().items() if name not in constants)
        self._weights = [tensor for tensor in weights if tensor.numel() > 1 and tensor.min() < tensor.max()]

    def reducer_override(self, value: object) -> object:
        if (
            isinstance(value, Tensor)
            and not value.is_meta
            and any(each.equal(value.to(each)) for each in self._weights)
        ):
            return torch.zeros, (tuple(value.shape),)
        return super().reducer_override(value)


def _unpack_layout(path: Path) -> nn.Module:
    version, _, layout = path.read_bytes().partition(b"\n")
    if version != _python_version() and b"cloudpickle" in layout:
        raise InputError(f"{path} holds layers compiled for Python {version.decode()}: use that version here too")
    model = pickle.loads(layout)
    for tensor in model.state_dict(keep_vars=True).values():
        if tensor.is_meta:  # Swapping in place keeps tied weights tied.
            storage = torch.full_like(tensor, tensor.is_floating_point(), device="cpu")  # Scales 1, counters 0.
            is_parameter = isinstance(tensor, nn.Parameter)
            torch.utils.swap_tensors(tensor, nn.Parameter(storage, tensor.requires_grad) if is_parameter else storage)
    reset_weights(model)
    return model


def _python_version() -> bytes:
    return b"%d.%d" % sys.version_info[:2]

"""The model that a config names, checked against its data before anything starts."""

import copy
import importlib.util
import site
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor, nn

from splitaudit.caveats import Caveat
from splitaudit.config import Config
from splitaudit_core.data.sources import Dataset
from splitaudit_core.errors import InputError
from splitaudit_core.extensions import describe
from splitaudit_core.files import Weights
from splitaudit_core.models.architecture import BUILT_IN, add_defences, pack_layout
from splitaudit_core.models.split import AFTER_CUT, BEFORE_CUT, SplitModel, split
from splitaudit_core.models.tracing import programs
from splitaudit_core.models.weights import load_weights, own_buffers, read_weights, reset_weights, without_wrappers
from splitaudit_core.seeds import seed_layers

RESHAPE = "data.size and data.channels change their shape"
USER_MODULE = "splitaudit_user_model"


@dataclass(frozen=True)
class Victim:
    model: SplitModel
    network: nn.Module  # Before it was cut.
    classes: int
    layout: bytes | None  # For a user's own model,
    sources: list[bytes]  # and the code that built it.

    @property
    def behaviour(self) -> bytes:
        """Changes whenever the function that a user's own model computes does, given its weights."""
        return b""

    def caveats(self) -> Iterator[Caveat]:
        if wiped := [name for name, value in own_buffers(self.model.server).items() if value.is_floating_point()]:
            yield Caveat(
                text=f"attackers get ones in place of the buffer {wiped[0]}, as it may have been learned. If it is a "
                "constant of the architecture, register it with persistent=False, and they may do better"
            )


def build_victim(config: Config, dataset: Dataset) -> Victim:
    settings, layout = config.model, None
    sources: list[bytes] = []
    with torch.random.fork_rng([]):
        seed_layers(config.seed, "initial weights")
        if builder := BUILT_IN.get(settings.name):
            model: nn.Module = builder(channels=dataset.shape[0], classes=dataset.classes, width=settings.width)
        else:
            model, layout, sources = (
                _adopt(settings.module) if settings.module is not None else _build_own(settings.name, settings.width)
            )
            if config.training.mode == "scratch":
                reset_weights(model)  # `build` may have returned trained weights.
        halves = split(model, settings.server_layers)
        classes = _count_outputs(halves, dataset, trained=config.pretrained or bool(settings.weights))
        _check_faithful(halves, model, dataset)
        add_defences(halves, config.defence, dataset.shape)
        if path := settings.weights or settings.start_from:
            weights = without_wrappers(read_weights(Path(path)), halves.whole)
            if not config.pretrained:
                weights = _as_a_start(halves, weights, new_head=not settings.weights)
            load_weights(halves.whole, weights, path)
        return Victim(halves, model, classes, layout, sources)


def _as_a_start(model: SplitModel, weights: Weights, *, new_head: bool) -> Weights:
    """Training will follow, so defences' layers may be new, and so may the last layer for another set of classes."""
    own, added = model.whole.state_dict(), (f"{BEFORE_CUT}.", f"{AFTER_CUT}.")
    kept = {name: value for name, value in weights.items() if name in own or not name.startswith(added)}
    fresh = [name for name in own if name.startswith(added) and name not in weights]
    head = [name for name, value in model.server.named_parameters() if value.dim() > 1 and not name.startswith(added)]
    if new_head and head and head[-1] in kept and kept[head[-1]].shape != own[head[-1]].shape:
        fresh += [name for name in own if name.rpartition(".")[0] == head[-1].rpartition(".")[0]]
    return kept | {name: own[name] for name in fresh}


def _adopt(model: nn.Module) -> tuple[nn.Module, bytes, list[bytes]]:
    """A copy of a model that was given from Python. Its classes travel by value unless they are installed."""
    model = copy.deepcopy(model).to("cpu", torch.float32)
    named = {type(layer).__module__ for layer in model.modules()} - {"__main__"}
    installed = (sys.prefix, sys.base_prefix, *site.getsitepackages(), site.getusersitepackages())
    modules = [
        module
        for name in sorted(named)
        if (module := sys.modules.get(name)) and not name.startswith("splitaudit_core.")
        if not str(vars(module).get("__file__")).startswith(installed)
    ]
    programs(model)
    return model, pack_layout(model, modules), [repr(model).encode()]


def _build_own(reference: str, width: float) -> tuple[nn.Module, bytes, list[bytes]]:
    file, _, function = reference.rpartition(":")
    if not file:
        raise InputError(f'model.name is "{reference}": choose {", ".join(BUILT_IN)}, or write "model.py:build"')
    path = Path(file)
    spec = importlib.util.spec_from_file_location(USER_MODULE, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"model.name: {path} is not a Python file")
    with _importing_from(path.parent) as own_modules:
        module = sys.modules[USER_MODULE] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
            model = getattr(module, function)(**({} if width == 1 else {"width": width}))
        except (Exception, SystemExit) as error:
            raise InputError(f"model.name: {describe(error, path).replace(USER_MODULE, path.name)}") from None
        if not isinstance(model, nn.Module):
            raise InputError(f"model.name: {reference} returned {type(model).__name__}, not a torch.nn.Module")
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise InputError(f"model.name: {reference} has lazy layers: pass one batch through them before returning")
        modules = list(own_modules(type(layer).__module__ for layer in model.modules()).values())
        sources = [
            function.encode(),
            *(Path(name).read_bytes() for each in modules if (name := vars(each).get("__file__"))),
        ]
        programs(model.to("cpu", torch.float32))
        return model, pack_layout(model, modules), sources


@contextmanager
def _importing_from(folder: Path) -> Iterator[Callable[[Iterable[str]], dict[str, ModuleType]]]:
    """Let a user's file import its neighbours, and forget them afterwards.

    Yields a function that lists the modules, new or named, that lie where other processes will not look.
    """
    earlier_modules, earlier_path = set(sys.modules), list(sys.path)

    def own_modules(named: Iterable[str]) -> dict[str, ModuleType]:
        roots = {folder, *(Path(entry).resolve() for entry in sys.path if entry not in earlier_path)}

        def is_own(top_level: str) -> bool:
            attributes = getattr(sys.modules.get(top_level), "__dict__", {})
            places = attributes.get("__path__") or [attributes.get("__file__")]
            return any(place and Path(place).resolve().parent in roots for place in places)

        candidates = (set(sys.modules) - earlier_modules) | (set(named) - {"__main__"})
        return {name: sys.modules[name] for name in sorted(candidates) if is_own(name.partition(".")[0])}

    sys.path.insert(0, str(folder))
    try:
        yield own_modules
    finally:
        for name in own_modules(()):
            del sys.modules[name]
        sys.path[:] = earlier_path


@torch.no_grad()
def _count_outputs(model: SplitModel, dataset: Dataset, *, trained: bool) -> int:
    model.whole.eval()
    try:
        activations = model.client(torch.rand(2, *dataset.shape))
        logits = model.server(activations.clone()) if isinstance(activations, Tensor) else None
    except Exception as error:
        raise InputError(
            f"model.name: the model cannot take images shaped {dataset.shape}: {error}. {RESHAPE}"
        ) from None
    if not isinstance(logits, Tensor) or logits.dim() != 2:
        raise InputError("model.name: one tensor must cross the cut, and the model must return rows x classes logits")
    if (logits >= 0).all() and torch.allclose(logits.sum(1), torch.ones(2)):
        raise InputError("model.name: the model returns probabilities. Remove its softmax, as the server applies one")
    if (outputs := logits.shape[1]) == 1:
        raise InputError("model.name: the model has one output. Give it a logit for each class, even if there are two")
    if outputs < dataset.classes or (trained and dataset.renumbered and outputs != dataset.classes):
        advice = (
            ': name each class by its output\'s number, and set data.class_order = "numbers"'
            if dataset.renumbered
            else ""
        )
        raise InputError(f"the model has {outputs} outputs, but data.source has {dataset.classes} classes{advice}")
    return outputs


@torch.no_grad()
def _check_faithful(halves: SplitModel, model: nn.Module, dataset: Dataset) -> None:
    """Tracing follows one path, and leaves out hooks on the modules that it looks into."""
    images, outputs = torch.randn(2, *dataset.shape), []
    for version in (model, halves.whole):
        seed_layers("check")
        outputs.append(version.eval()(images.clone()))
    if not torch.allclose(outputs[0], outputs[1], rtol=1e-3, atol=1e-5, equal_nan=True):
        raise InputError(
            "model.name: once cut, the model gives other outputs. Move any hook, or Python state that forward changes, "
            "into a small module of its own, which is never looked into"
        )

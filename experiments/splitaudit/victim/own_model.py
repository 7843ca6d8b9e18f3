"""A user's own model, from a file or from Python, with where each of its tensors came from."""

import importlib.util
import site
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from types import ModuleType

from torch import Tensor, nn

from splitaudit.config.schema import ModelSettings
from splitaudit_core.errors import InputError
from splitaudit_core.extensions import describe
from splitaudit_core.models.builtin.catalogue import BUILT_IN
from splitaudit_core.models.copies import plain_copy
from splitaudit_core.models.cutting.tracing import programs
from splitaudit_core.models.weights.origins import Origin, OriginTracker

USER_MODULE = "splitaudit_user_model"
SMALLER = "lower model.width, or use a smaller model"


@dataclass(frozen=True)
class OwnModel:
    network: nn.Module
    modules: list[ModuleType]  # Those that other processes cannot import.
    sources: list[bytes]  # The code that built it.
    origins: dict[str, Origin]  # By the names in its state dict.


def own_model(settings: ModelSettings, **sizes: int) -> OwnModel:
    """A function gets those of `sizes` that it has a parameter for, with no default."""
    return _build(settings.name, settings.width, sizes) if settings.module is None else _adopt(settings.module)


def is_installed(module_name: str) -> bool:
    installed = (sys.prefix, sys.base_prefix, *site.getsitepackages(), site.getusersitepackages())
    file = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__")
    return module_name.startswith("splitaudit_core.") or (module_name != "__main__" and str(file).startswith(installed))


def is_uniform(tensor: Tensor) -> bool:
    return bool((tensor == tensor.flatten()[:1]).all())


def _adopt(given: nn.Module) -> OwnModel:
    """A copy of a model that was given from Python. Its classes travel by value unless they are installed."""
    model = plain_copy(given)
    named = {kind.__module__ for layer in model.modules() for kind in type(layer).__mro__} - {"__main__", "builtins"}
    modules = [sys.modules[name] for name in sorted(named) if name in sys.modules and not is_installed(name)]
    programs(model)
    # Nobody saw it being built. These origins hold only if it is untrained, and even then a backbone may be loaded.
    origins = {
        name: Origin.LOADED if isinstance(value, nn.Parameter) and not is_uniform(value) else Origin.CONSTANT
        for name, value in model.state_dict(keep_vars=True).items()
    }
    return OwnModel(model, modules, [repr(given).encode()], origins)


def _build(reference: str, width: float, sizes: Mapping[str, int]) -> OwnModel:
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
            with OriginTracker(SMALLER) as tracker:
                # From the source: Python's cached bytecode misses an edit that keeps the file's size and second.
                exec(compile(path.read_bytes(), path, "exec"), vars(module))
                build = getattr(module, function)
                required = [key for key, each in signature(build).parameters.items() if each.default is each.empty]
                arguments: dict[str, float] = {key: sizes[key] for key in required if key in sizes}
                built = build(**arguments, **({} if width == 1 else {"width": width}))
        except (Exception, SystemExit) as error:
            raise InputError(f"model.name: {describe(error, path).replace(USER_MODULE, path.name)}") from None
        if not isinstance(built, nn.Module):
            raise InputError(f"model.name: {reference} returned {type(built).__name__}, not a torch.nn.Module")
        model = plain_copy(built)
        modules = list(own_modules(type(layer).__module__ for layer in model.modules()).values())
        sources = [
            function.encode(),
            *(Path(name).read_bytes() for each in modules if (name := vars(each).get("__file__"))),
        ]
        programs(model)
        return OwnModel(model, modules, sources, dict(zip(model.state_dict(), tracker.origins(built), strict=True)))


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

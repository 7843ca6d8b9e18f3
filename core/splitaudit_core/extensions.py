"""A user's own attack or defence, named as "FILE.py:CLASS". Each party that needs the file gets a copy."""

import hashlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import BaseModel, ValidationInfo, ValidatorFunctionWrapHandler, WrapValidator

from splitaudit_core.errors import InputError

FOLDER = "extensions"


def source_of(name: str) -> Path | None:
    """None for a built-in name."""
    return Path(name.rpartition(":")[0]) if ":" in name else None


def copy_in(folder: Path, source: Path) -> Path:
    """Where a party's folder keeps its copy. Two files may have the same name."""
    return folder / FOLDER / hashlib.sha256(bytes(source)).hexdigest()[:8] / source.name


def or_own(base: type[BaseModel]) -> WrapValidator:
    """Let a union of built-in entries take any subclass of `base` from a file."""

    def validate(entry: Any, built_in: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        if isinstance(entry, base):
            return entry
        name = entry.get("name") if isinstance(entry, dict) else None
        if not isinstance(name, str) or (path := source_of(name)) is None:
            return built_in(entry)
        module = _import(copy_in(info.context, path) if info.context else path)
        kind = getattr(module, class_name := name.rpartition(":")[2], None)
        if not (isinstance(kind, type) and issubclass(kind, base)):
            raise InputError(f"{path} has no subclass of splitaudit.{base.__name__} called {class_name}")
        if missing := sorted(getattr(kind, "__abstractmethods__", ())):
            raise InputError(f"{name} has no method {missing[0]}")
        return kind.model_validate(entry)

    return WrapValidator(validate)


def describe(error: BaseException, path: Path) -> str:
    """An error in a user's file, with its line."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return f"{path}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}"


def _import(path: Path) -> ModuleType:
    if not path.is_file() or path.suffix != ".py":
        raise InputError(f"{path} is not a Python file")
    name = f"splitaudit_extension_{hashlib.sha256(path.read_bytes()).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_loader(name, loader=None)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise InputError(describe(error, path)) from None
    return sys.modules[name]

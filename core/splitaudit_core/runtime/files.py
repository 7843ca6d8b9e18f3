"""Writing files whole or not at all."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from splitaudit_core.errors import InputError, writing

Weights = dict[str, Tensor]


def write_bytes(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    write_bytes(path, json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")


def json_as_tensor(text: str) -> Tensor:
    """So that a checkpoint, which is one file of tensors, can hold it."""
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def snapshot(tensors: Mapping[str, Tensor]) -> Weights:
    """Row-major copies on the CPU that share no memory with their source or each other."""
    return {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    write_bytes(path, safetensors.torch.save(snapshot(tensors)))


def read_tensors(path: Path) -> Weights:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path} as safetensors: {error}") from None

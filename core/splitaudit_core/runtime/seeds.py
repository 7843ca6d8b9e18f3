"""Randomness as a function of (party, epoch, step), so that none needs saving and order never matters."""

import hashlib
import re

import torch


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:6])


def generator_for(*parts: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*parts))


def seed_layers(*parts: int | str) -> None:
    """Seed the global generators, which are the only ones that dropout and weight initialisers can use."""
    seed = derive_seed(*parts)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def without_sweep_suffix(name: str) -> str:
    """A sweep adds "@..." to an attack's id, which must not change its result."""
    return re.sub(r"@[0-9a-f]{12}", "", name)

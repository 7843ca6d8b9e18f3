"""Randomness as a function of (party, epoch, step), so that none needs saving and order never matters."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:6])


def generator_for(*parts: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*parts))


@contextmanager
def drawing_from(generator: torch.Generator, device: torch.device | None = None) -> Iterator[None]:
    """Lend a generator to dropout, initialisers and users' code, which take none. torch's own are left as they were."""
    cuda = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(cuda):
        torch.set_rng_state(generator.get_state())
        for each in cuda:
            with torch.cuda.device(each):
                torch.cuda.manual_seed(generator.initial_seed())
        yield
        generator.set_state(torch.get_rng_state())


def without_sweep_suffix(name: str) -> str:
    """A sweep adds "@..." to an attack's id, which must not change its result."""
    return re.sub(r"@[0-9a-f]{12}", "", name)

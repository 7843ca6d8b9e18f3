"""Dealing a training set out to clients: evenly, or with each holding more of some classes."""

from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from splitaudit_core.errors import InputError
from splitaudit_core.settings import Count, Positive, Settings

BALANCING_ROUNDS = 200


class Sharding(Settings):
    kind: Literal["iid", "dirichlet", "classes"] = "iid"
    concentration: Positive = Field(0.5, ge=1e-3)
    classes: Count = 2

    @model_validator(mode="before")
    @classmethod
    def _fill_kind(cls, entry: Any) -> Any:
        """`"dirichlet"` alone is enough, and so is `{classes = 3}`."""
        if not isinstance(entry, dict):
            return {"kind": entry} if isinstance(entry, str) else entry
        if "kind" not in entry and {"classes", "concentration"} <= entry.keys():
            raise ValueError("shards have both classes and concentration: give one, or say which kind is meant")
        return {
            "kind": "classes" if "classes" in entry else "dirichlet" if "concentration" in entry else "iid",
            **entry,
        }


class Sampling(Sharding):
    """How one party's rows are drawn."""

    pooled: Count = Field(1, le=1000)  # It holds this many shards, whose classes are chosen independently.


def deal(labels: Tensor, clients: int, sharding: Sharding, generator: torch.Generator) -> list[Tensor]:
    """Each client's row numbers. They are disjoint and complete, and as equal in size as the classes allow."""
    order = torch.randperm(len(labels), generator=generator)
    if sharding.kind == "iid":
        return list(order.tensor_split(clients))
    present, counts = labels.unique(return_counts=True)
    if sharding.kind == "classes" and clients * sharding.classes < len(present):
        raise InputError(
            f"data.shards: {clients} clients of {sharding.classes} classes each cannot hold {len(present)} classes"
        )
    shares = _preferences(clients, len(present), sharding, generator, "data.shards")
    for _ in range(BALANCING_ROUNDS):
        shares /= shares.sum(1, keepdim=True)
        shares *= counts / shares.sum(0)
    ends = shares.cumsum(0).round().long()
    parts = [order[labels[order] == label].tensor_split(ends[:-1, index]) for index, label in enumerate(present)]
    shards = [torch.cat(own) for own in zip(*parts, strict=True)]
    if not all(map(len, shards)):
        raise InputError(f"data.shards: these {len(labels)} rows leave one of {clients} clients with none")
    return shards


def draw(labels: Tensor, count: int, sharding: Sampling, generator: torch.Generator, key: str) -> Tensor:
    """The row numbers of one party that holds `count` rows, which others may hold too."""
    if sharding.kind == "iid":
        return torch.randperm(len(labels), generator=generator)[:count]
    _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
    shards = [_preferences(1, len(counts), sharding, generator, key)[0] for _ in range(sharding.pooled)]
    weights = (torch.stack(shards).mean(0) / counts)[classes]
    if count > (available := int(weights.count_nonzero())):
        held = len(classes[weights > 0].unique())
        raise InputError(f"{key}: those {held} classes have {available} rows, and {count} are wanted")
    return torch.multinomial(weights, count, generator=generator)


def mislabel(labels: Tensor, share: float, classes: int, generator: torch.Generator) -> Tensor:
    """Give this share of the rows one of the other classes."""
    rows = torch.randperm(len(labels), generator=generator)[: round(share * len(labels))]
    return labels.index_put(
        (rows,), (labels[rows] + torch.randint(1, classes, rows.shape, generator=generator)) % classes
    )


def _preferences(clients: int, classes: int, sharding: Sharding, generator: torch.Generator, key: str) -> Tensor:
    """clients x classes, in float64."""
    if sharding.kind == "dirichlet":
        random = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
        return torch.from_numpy(random.dirichlet([sharding.concentration] * classes, clients)).clamp(min=1e-30)
    if sharding.classes > classes:
        raise InputError(f"{key}.classes is {sharding.classes}, but the training set has {classes} classes")
    held = torch.randperm(classes, generator=generator)[torch.arange(clients * sharding.classes) % classes]
    return torch.zeros(clients, classes, dtype=torch.float64).scatter(1, held.view(clients, -1), 1)

"""A model's identity follows the function that it computes, and nothing else."""

import pytest
import torch
from torch import nn

from models import plain
from splitaudit.victim.behaviour import behaviour_of

IMAGES = torch.randn(2, 1, 8, 8, generator=torch.Generator().manual_seed(0))


def with_forward(body, **attributes):
    """As a notebook's cell defines it."""
    scope = {"torch": torch, "__name__": "__main__", "LIMIT": attributes.get("limit")}
    exec(f"class Layer(torch.nn.Module):\n    def forward(self, x):\n        return {body}", scope)
    vars(layer := scope["Layer"]()).update(attributes)
    return layer


@pytest.mark.parametrize(
    ("layer", "first", "second"),
    [
        (with_forward, "x", "x.sigmoid()"),
        (with_forward, "x", "x.detach()"),
        (with_forward, "x / 2 if x.max() > 1e9 else x", "x / 3 if x.max() > 1e9 else x"),
        (lambda limit: with_forward("x / LIMIT if x.max() > 1e9 else x", limit=limit), 2, 3),
        (lambda scale: with_forward("x * self.scale", scale=scale), 1.0, 1.0000001),
        (lambda scale: with_forward("x * self.scale", scale=torch.full((32,), scale)), 1.0, 2.0),
        (lambda name: with_forward("getattr(x, self.name)()", name=name), "relu", "tanh"),
        (nn.Dropout, 0.1, 0.2),
        (nn.GELU, "none", "tanh"),
        (lambda momentum: nn.BatchNorm1d(32, momentum=momentum), 0.1, 0.2),
    ],
)
def test_it_changes_with_the_function_and_not_with_the_weights(layer, first, second):
    one, again, other = (behaviour_of(plain(layer(each), nn.Linear(32, 10)), IMAGES) for each in (first, first, second))
    assert one == again != other

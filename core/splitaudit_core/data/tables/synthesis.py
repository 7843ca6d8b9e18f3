"""Random columns, for an attacker who knows a table's layout and none of its rows."""

import torch
from torch import Tensor


def random_numbers(rows: int, columns: int, generator: torch.Generator) -> Tensor:
    """In standard deviations. Real columns are often skewed, so most entries are near the mean and a few far off."""
    noise, spread = torch.randn(2, rows, columns, generator=generator)
    return noise * (0.6 * spread - 0.3).exp()


def random_categories(rows: int, categories: int, generator: torch.Generator) -> Tensor:
    return torch.randint(max(1, categories), (rows,), generator=generator).float()

"""A batch's gradient, summed over parts of it, so that large inputs fit in memory."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def backward_in_parts(
    loss: Callable[..., Tensor], batch: Sequence[Tensor], parts: int, parameters: Sequence[Tensor]
) -> Tensor:
    """With several parts, `loss` must be a mean over the rows of its columns. Returns the whole batch's."""
    if parts == 1:
        (value := loss(*batch)).backward(inputs=parameters)
        return value.detach()
    values = []
    for part in zip(*(column.tensor_split(parts) for column in batch), strict=True):
        (value := loss(*part) * (len(part[0]) / len(batch[0]))).backward(inputs=parameters)
        values.append(value.detach())
    return torch.stack(values).sum()

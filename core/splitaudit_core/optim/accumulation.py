"""A batch's gradient, summed over parts of it, so that large inputs fit in memory."""

from collections.abc import Callable, Sequence

from torch import Tensor


def backward_in_parts(
    loss: Callable[..., Tensor], batch: Sequence[Tensor], parts: int, parameters: Sequence[Tensor]
) -> Tensor:
    """`loss` is a mean over the rows of its columns. Returns the whole batch's."""
    values = []
    for part in zip(*(column.tensor_split(parts) for column in batch), strict=True):
        value = loss(*part) * (len(part[0]) / len(batch[0]))
        value.backward(inputs=parameters)
        values.append(value.detach())
    return sum(values[1:], values[0])

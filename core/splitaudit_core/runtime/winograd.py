"""Winograd's 3x3 convolution for small feature maps on a CPU, as three matrix products.

torch's CPU kernels convolve directly. On maps of 8x8 and below, where deep layers spend their time, this form needs
a quarter of the multiplications, and its relative error in float32 is about 2e-6. Autograd differentiates it twice.
The method is from Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

# Interpolation points for each size of output tile. The last point, at infinity, is implied.
POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, 1.0, -1.0, 2.0, -0.5)}
SIDES = (2, 4, 8)
MIN_ROWS = 32  # Fewer do not repay the transform of the kernel.

_frozen_kernels = WeakTensorKeyDictionary()


class WinogradMode(TorchFunctionMode):
    """Within this context, every convolution that would gain goes through `convolve`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.conv2d and args[3:] == ((1, 1), (1, 1), (1, 1), 1) and _gains(args[0], args[1]):
            return convolve(*args[:3])
        return func(*args, **(kwargs or {}))


def _gains(maps: Tensor, kernel: Tensor) -> bool:
    outputs, inputs, *window = kernel.shape
    side = maps.shape[-1]
    if window != [3, 3] or maps.shape[2:] != (side, side) or side not in SIDES or maps.dtype != torch.float32:
        return False
    # The transforms cost in proportion to inputs + outputs, and the saving grows with their product.
    return len(maps) >= MIN_ROWS and inputs * outputs / (inputs + outputs) >= max(16, 0.65 * side * side)


def convolve(maps: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """`conv2d(maps, kernel, bias, padding=1)` for square maps whose side is in SIDES."""
    rows, inputs, side, _ = maps.shape
    to_tiles, _, from_tiles = _transforms(side)
    kernels = _transformed(kernel, side) if kernel.requires_grad else _transformed_once(kernel, side)
    tiles = (to_tiles @ maps.permute(2, 3, 0, 1).reshape(side * side, -1)).view(len(kernels), -1, inputs)
    products = torch.bmm(tiles, kernels.mT).view(len(to_tiles), -1)
    result = (from_tiles @ products).view(side, side, rows, -1)
    if bias is not None:
        result = result + bias
    # As in torch's own kernels, channels come last in memory only if they did in an argument.
    layout = torch.contiguous_format if maps.is_contiguous() and kernel.is_contiguous() else torch.channels_last
    return result.permute(2, 3, 0, 1).contiguous(memory_format=layout)


def _transformed(kernel: Tensor, side: int) -> Tensor:
    return (_transforms(side)[1] @ kernel.permute(2, 3, 0, 1).reshape(9, -1)).view(-1, *kernel.shape[:2])


def _transformed_once(kernel: Tensor, side: int) -> Tensor:
    """For a frozen layer. The weights are compared, because a fused optimiser changes them without a trace."""
    earlier, transformed = _frozen_kernels.setdefault(kernel, {}).get(side, (None, None))
    if earlier is None or not earlier.equal(kernel):
        _frozen_kernels[kernel][side] = kernel.clone(), (transformed := _transformed(kernel, side))
    return transformed


@cache
def _transforms(side: int) -> tuple[Tensor, Tensor, Tensor]:
    """The input, kernel and output transforms, with padding and tiling folded in."""
    tile = min(side, 4)
    span, tiles = tile + 2, side // tile

    def vandermonde(columns: int) -> Tensor:
        finite = [[point**power for power in range(columns)] for point in POINTS[tile]]
        return torch.tensor([*finite, [0.0] * (columns - 1) + [1.0]], dtype=torch.float64)

    gather = torch.zeros(span, tiles, side + 2, dtype=torch.float64)
    scatter = torch.zeros(side, span, tiles, dtype=torch.float64)
    for index, start in enumerate(range(0, side, tile)):
        gather[:, index, start : start + span] = vandermonde(span).inverse().T
        scatter[start : start + tile, :, index] = vandermonde(tile).T
    gather = gather[..., 1:-1]  # The padding is zero, so its columns drop out.
    return (
        torch.einsum("ath,buw->abtuhw", gather, gather).reshape(-1, side * side).float(),
        torch.kron(vandermonde(3), vandermonde(3)).float(),
        torch.einsum("hat,wbu->hwabtu", scatter, scatter).reshape(side * side, -1).float(),
    )

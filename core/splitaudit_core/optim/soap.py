"""SOAP: Adam in the eigenbasis of each weight's gradient covariances (Vyas and others, 2024).

Copying a teacher is a badly conditioned regression, and on it this needs several times fewer steps than Adam. A kernel
has three axes here: outputs, taps and inputs.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM, SQUARE_MOMENTUM, COVARIANCE_MOMENTUM = 0.9, 0.99, 0.9
BLOCK = 256  # Longer axes are cut up, as a rotation costs in proportion to its length.
EARLY_STEPS = 10  # Covariances change quickly at first.
COVARIANCE_EVERY, BASIS_EVERY = 5, 25


class Soap(torch.optim.Optimizer):
    def __init__(self, groups: Iterable[dict[str, Any]], precision: torch.dtype = torch.float32) -> None:
        """`precision` is that of each step's rotations, which are most of the work."""
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0})
        self._precision = precision

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        live = [(group, weight) for group in self.param_groups for weight in group["params"] if weight.grad is not None]
        # Every batch counts alike, since one outlier would otherwise steer the covariances for many steps.
        # A lone number, such as a small temperature, can have a gradient that dwarfs all the others.
        sized = [weight for _, weight in live if weight.numel() > 1] or [weight for _, weight in live]
        norm = nn.utils.get_total_norm([weight.grad for weight in sized]).clamp(min=1e-30)
        for group, weight in live:
            if weight.dim() > 1:
                weight.mul_(1 - group["lr"] * group["weight_decay"])
            for index, (block, gradient) in enumerate(zip(_blocks(weight), _blocks(weight.grad), strict=True)):
                scaled = (gradient / norm).reshape(len(block), -1, block.shape[-1]).contiguous()
                if index not in self.state[weight]:
                    self.state[weight][index] = _Moments(scaled, self._precision, rotated=weight.dim() > 1)
                block.sub_(self.state[weight][index].direction(scaled).view(block.shape), alpha=group["lr"])


def _blocks(tensor: Tensor) -> list[Tensor]:
    """Views, with outputs first and inputs last."""
    if tensor.dim() < 2:
        return [tensor.view(1, -1)]
    return [block for rows in tensor.movedim(1, -1).split(BLOCK) for block in rows.split(BLOCK, dim=-1)]


class _Moments:
    def __init__(self, gradient: Tensor, precision: torch.dtype, *, rotated: bool) -> None:
        self._steps, self._precision = 0, precision
        self._mean, self._square = torch.zeros_like(gradient), torch.zeros_like(gradient)
        sizes = {axis: size for axis, size in enumerate(gradient.shape) if rotated and 1 < size <= BLOCK}
        self._covariances = {axis: gradient.new_zeros(size, size) for axis, size in sizes.items()}
        self._bases: dict[int, Tensor] = {}

    def direction(self, gradient: Tensor) -> Tensor:
        self._steps = steps = self._steps + 1
        if steps <= EARLY_STEPS or steps % COVARIANCE_EVERY == 0:
            for axis, covariance in self._covariances.items():
                rows = gradient.movedim(axis, 0).flatten(1)
                covariance.addmm_(rows, rows.T, beta=COVARIANCE_MOMENTUM)
        if steps == 1:
            self._bases = {axis: _eigenvectors(each) for axis, each in self._covariances.items()}
        elif steps % (3 if steps <= EARLY_STEPS else BASIS_EVERY) == 0:
            self._refresh_bases()
        gradient = self._rotate(gradient)
        self._mean.lerp_(gradient, 1 - MOMENTUM)
        self._square.mul_(SQUARE_MOMENTUM).addcmul_(gradient, gradient, value=1 - SQUARE_MOMENTUM)
        correction = (1 - SQUARE_MOMENTUM**steps) ** 0.5 / (1 - MOMENTUM**steps)
        return self._rotate((self._square + 1e-26).rsqrt_().mul_(self._mean).mul_(correction), back=True)

    def _refresh_bases(self) -> None:
        """One step of power iteration, which keeps each vector in line with its second moments."""
        mean = self._rotate(self._mean, back=True)
        for axis, basis in self._bases.items():
            stretched = self._covariances[axis] @ basis
            order = (basis * stretched).sum(0).argsort(descending=True)
            self._square = self._square.index_select(axis, order)
            self._bases[axis] = torch.linalg.qr(stretched[:, order] + 1e-30 * basis[:, order]).Q
        self._mean = self._rotate(mean)

    def _rotate(self, tensor: Tensor, *, back: bool = False) -> Tensor:
        for axis, basis in self._bases.items():
            tensor, matrix = tensor.to(self._precision), (basis.T if back else basis).to(self._precision)
            if axis == 0:
                tensor = (matrix.T @ tensor.flatten(1)).view(tensor.shape)
            else:
                tensor = torch.bmm(matrix.T.expand(len(tensor), -1, -1), tensor) if axis == 1 else tensor @ matrix
        return tensor.to(self._mean.dtype)


def _eigenvectors(covariance: Tensor) -> Tensor:
    # In float64, where the solver converges on a covariance of low rank. NaN is left for the fit to report.
    return torch.linalg.eigh(covariance.double().nan_to_num(0, 0, 0)).eigenvectors.flip(1).to(covariance.dtype)

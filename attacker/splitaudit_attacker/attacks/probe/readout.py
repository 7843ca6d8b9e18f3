"""Reading a server's softmax out of one activation's gradients for several labels."""

from dataclasses import dataclass

import torch
from torch import Tensor

RIDGE = 1e-14
EXACT = 1e-3  # A residual under this is rounding error.
NEARLY_COMPLETE = 0.03  # With only some labels asked, a larger residual means that a likely class was left out.
NULL = 1e-11  # An eigenvalue under this is zero, but for float32's rounding.
NOISE_SHARE = 0.9
MIN_FLOOR, MAX_FLOOR = 1e-6, 0.1


@dataclass(frozen=True)
class Readout:
    probabilities: Tensor  # rows x labels
    residual: Tensor  # How far the weighted gradients are from summing to zero, relative to their size.
    solved: Tensor  # False where the equations do not pin the probabilities down.

    @property
    def exact(self) -> Tensor:
        return self.solved & (self.residual < EXACT)

    @property
    def floor(self) -> Tensor:
        """For each row, the probability under which values cannot be told apart."""
        return self.residual.clamp(MIN_FLOOR, MAX_FLOOR)


def read_probabilities(gradients: Tensor, *, every_class: bool) -> Readout:
    """Solve sum_y p_y g_y = 0 for p. `gradients` is rows x labels x activation."""
    flat = gradients.flatten(2).double()
    gram = flat @ flat.mT
    gram /= gram.diagonal(dim1=1, dim2=2).mean(1).clamp(min=1e-300)[:, None, None]
    values, vectors = torch.linalg.eigh(gram)
    values = values.clamp(min=0)
    # Over all classes the true matrix is singular, so its least eigenvalue is noise, which would flatten p.
    noise = NOISE_SHARE * values[:, :1] if every_class else 0
    weights = (vectors @ (vectors.sum(1) / (values - noise + RIDGE))[..., None])[..., 0].clamp(min=1e-300)
    probabilities = weights / weights.sum(1, keepdim=True)
    residual = torch.einsum("ri,rij,rj->r", probabilities, gram, probabilities).clamp(min=0).sqrt()
    unique = values[:, 1] > NULL if values.shape[1] > 1 else torch.zeros_like(residual, dtype=torch.bool)
    solved = unique if every_class else unique & (residual < NEARLY_COMPLETE)
    return Readout(probabilities.float(), residual.float(), solved)

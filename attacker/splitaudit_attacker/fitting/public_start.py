"""What public weights, and the client half beside them, say of the layers that an attack has to fit."""

import math
from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn

from splitaudit_attacker.fitting.survey import batch_norms, size
from splitaudit_attacker.workbench import Workbench

USUAL_DRIFT = 0.03  # How far a short fine-tuning moves a weight matrix, relative to its size.
MOST_PACE = 25.0
LEAST_SIZE = 1e-3  # Some layers start at zero.
ROUNDING = 2e-3  # The drift of weights that were only stored in 16 bits.


@dataclass(frozen=True)
class PublicStart:
    """Of one module. It is empty where there are no public weights."""

    body: dict[Tensor, float]  # The parameters that start from public values, but for the head's, and their sizes.
    drift: float | None  # How far the client half is from its public weights, relative to their size.
    frozen_norms: list[nn.Module]  # BatchNorm layers whose statistics the victim seems to have left alone.

    @classmethod
    def of(cls, bench: Workbench, module: nn.Module) -> Self:
        public = bench.public_tensors()
        body: dict[Tensor, float] = {}
        layers = [layer for layer in module.modules() if list(layer.parameters(recurse=False))]
        # A head is fitted afresh even if its shape is the public one's, since its classes may be others.
        head = next((layer for layer in reversed(layers) if _has_rows(layer, bench.architecture.classes)), None)
        for layer in (each for each in layers if each is not head):
            sizes = {each: size(public[each]) for each in layer.parameters(recurse=False) if each in public}
            # A bias may be near zero, and is to move as far as the weights beside it.
            body |= {
                each: max(LEAST_SIZE, *([own] if each.dim() > 1 else sizes.values())) for each, own in sizes.items()
            }
        # The outsider fits the client half too, and has never seen the victim's.
        client = nn.Identity() if module is bench.surrogate.whole else bench.surrogate.client
        matrices = [each for each in client.parameters() if each in public and each.dim() > 1]
        drifts = [size(each - public[each].to(each)) / max(LEAST_SIZE, size(public[each])) for each in matrices]
        means = [layer.running_mean for layer in batch_norms(client) if layer.running_mean in public]
        frozen = bool(means) and all(each is not None and each.allclose(public[each].to(each), 1e-2) for each in means)
        norms: list[nn.Module] = [layer for layer in batch_norms(module) if frozen and layer.running_mean in public]
        return cls(body, math.fsum(drifts) / len(drifts) if drifts else None, norms)

    @property
    def frozen(self) -> bool:
        """Fine-tuning left the client half as it was, but for rounding, and so perhaps every layer before the head."""
        return self.drift is not None and self.drift < ROUNDING

    @property
    def pace(self) -> float:
        """The further fine-tuning took the client half, the further the server half has to go."""
        return min(MOST_PACE, max(1, (self.drift or 0) / USUAL_DRIFT))


def _has_rows(layer: nn.Module, classes: int) -> bool:
    return any(each.dim() > 1 and classes in each.shape[:2] for each in layer.parameters(recurse=False))

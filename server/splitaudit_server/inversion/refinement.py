"""Moving a decoder's images until their activations match, mostly in the ways in which that decoder errs."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from splitaudit_core.optim.schedules import rate_factor
from splitaudit_server.inversion.optimisation import mismatch_with
from splitaudit_server.inversion.replica import Replica

PRIORS = (0.3, 0.06, 0.012, 0.002)  # Weights of the distance moved. The best depends on how much the cut discards.
TRIAL_ROWS = 24
RATE = 0.15
AXES = (1, 2, 3)  # Across the channels too, since brightness and colour err by different amounts.

Decode = Callable[[Tensor], Tensor]


def with_refinement(
    decode: Decode,
    replica: Replica,
    held: tuple[Tensor, Tensor],
    error_of: Callable[[Tensor, Tensor], Tensor],
    steps: int,
) -> Decode:
    """`held` has activations and images that the decoder has not learned. It is kept as it is if they gain nothing."""
    activations, images = held
    decoded = decode(activations)
    spread = torch.fft.rfftn(decoded - images, dim=AXES, norm="ortho").abs().square().mean(0).sqrt()

    def refined(prior: float, target: Tensor) -> Tensor:
        start, mismatch = decode(target), mismatch_with(replica, target)

        def moved(by: Tensor) -> Tensor:
            step = torch.fft.irfftn(torch.fft.rfftn(by, dim=AXES) * spread, start.shape[1:], dim=AXES)
            return replica.architecture.modality.constrained(start + step)

        shift = torch.zeros_like(start, memory_format=torch.contiguous_format).requires_grad_()
        optimiser = torch.optim.Adam([shift], eps=1e-12)
        for step in replica.metrics.track("refining the decoder's images", steps):
            optimiser.param_groups[0]["lr"] = RATE * rate_factor("one-cycle", step, steps)
            (shift.grad,) = torch.autograd.grad(mismatch(moved(shift)) + prior * shift.square().mean(), shift)
            optimiser.step()
        return moved(shift.detach())

    rows = slice(replica.rows if replica.mixes_rows else TRIAL_ROWS)
    choices: list[Decode] = [decode, *(partial(refined, prior) for prior in PRIORS)]
    return min(choices, key=lambda each: float(error_of(each(activations[rows]), images[rows])))

"""Starting a surrogate's parameters at a size that suits the function, however the model writes it.

Initial weights and learning rates assume inputs and logits of about unit size. But one function can be written with its
activations a hundred times larger, with a constant between two layers, or with a learned scale on its logits.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from splitaudit_attacker.fitting.survey import centred, repeatable, size, survey

ROWS = 32
USUAL_INPUT = 0.5  # The root mean square that an unusual input is brought to.
LEAST, MOST = 0.1, 4.0  # Sizes between these are usual.
USUAL_LOGITS = 3.0  # A trained classifier's, about their mean.
MULTIPLIER_TRIALS = [sign * 2 ** (power / 2) for sign in (1, -1) for power in range(-24, 25)]


@dataclass
class Scales:
    units: dict[Tensor, float] = field(default_factory=dict)  # A parameter's size, as a multiple of the usual one.
    multipliers: set[Tensor] = field(default_factory=set)  # These may have to change by orders of magnitude.
    settled: bool = False

    @torch.no_grad()
    def settle(self, module: nn.Module, inputs: Tensor, public: Collection[Tensor], slopes: float | None) -> None:
        """Resize the parameters that are not `public`. This is done once, before the first fit.

        `slopes` is the size of the victim's gradients for these inputs, if that is known.
        """
        self.settled = True
        inputs = inputs[:ROWS] if len(inputs) > 1 else torch.cat([inputs, inputs])
        fresh: dict[Tensor, str] = {each: name for name, each in module.named_parameters() if each not in public}
        scalars = [each for each, name in fresh.items() if each.numel() == 1 and not name.endswith("bias")]
        self.multipliers.update(scalars)
        found = survey(module, inputs)
        for product in found.products:
            if _unusual(product.input_size) and product.weight in fresh and product.weight not in self.units:
                self._resize([product.weight], USUAL_INPUT / product.input_size)
        if not found.products or (last := found.products[-1]).weight not in fresh:
            return

        def logit_size() -> float:
            with repeatable(module):
                return size(centred(module(inputs.clone())))

        @torch.enable_grad()
        def slope_size() -> float:
            with repeatable(module):
                logits = module((leaf := inputs.detach().requires_grad_()).clone())
            labels = torch.arange(len(logits), device=logits.device) % logits.shape[1]
            return size(torch.autograd.grad(F.cross_entropy(logits, labels, reduction="sum"), leaf)[0])

        if not _shrinks_with(logit_size, layer := [last.weight, *last.biases]):
            measure, wanted = (slope_size, slopes) if slopes else (logit_size, USUAL_LOGITS)
            candidates = [each for each in (*found.after_last, *scalars) if each in fresh and "bias" not in fresh[each]]
            self._find_multiplier(lambda: measure() / wanted, candidates)
        elif _unusual(found.logit_size):
            self._resize(layer, 1 / found.logit_size)

    def _resize(self, parameters: Sequence[Tensor], factor: float) -> None:
        for parameter in parameters:
            parameter.mul_(factor)
            self.units[parameter] = self.units.get(parameter, 1.0) * factor

    def _find_multiplier(self, ratio: Callable[[], float], candidates: Sequence[Tensor]) -> None:
        """The logits are normalised, so no weight matrix can make them larger. Look for what brings `ratio` to 1."""

        def miss(parameter: Tensor, value: float) -> float:
            with _holding(parameter, torch.full_like(parameter, value)):
                found = ratio()
            return abs(math.log(found)) if 0 < found < math.inf else math.inf

        for parameter in candidates:
            if abs(miss(parameter, 0.5) - miss(parameter, 2)) > 0.01:
                # A negative multiplier does no better than a positive one, but a logarithm may have to be negative.
                misses = {value: miss(parameter, value) + 0.01 * (value < 0) for value in MULTIPLIER_TRIALS}
                parameter.fill_(min(misses, key=misses.__getitem__))
                self.multipliers.add(parameter)
                return


def _unusual(value: float) -> bool:
    return 0 < value < LEAST or MOST < value < math.inf


def _shrinks_with(logit_size: Callable[[], float], parameters: Sequence[Tensor]) -> bool:
    before = logit_size()
    with ExitStack() as stack:
        for parameter in parameters:
            stack.enter_context(_holding(parameter, parameter / 4))
        return logit_size() < 0.7 * before


@contextmanager
def _holding(parameter: Tensor, value: Tensor) -> Iterator[None]:
    earlier = parameter.clone()
    parameter.copy_(value)
    yield
    parameter.copy_(earlier)

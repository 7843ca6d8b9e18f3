"""The one loop that fits every surrogate."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor, nn
from torch.nn import functional as F

from splitaudit_attacker.fitting.optimiser import Optimiser
from splitaudit_attacker.fitting.public_start import PublicStart
from splitaudit_attacker.fitting.settings import FitSettings
from splitaudit_attacker.synthesis.statistics import estimate_statistics
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.data.stored import shuffled_rows
from splitaudit_core.errors import RunError
from splitaudit_core.models.layers import Dropout
from splitaudit_core.optim.accumulation import backward_in_parts
from splitaudit_core.optim.schedules import rate_factor
from splitaudit_core.runtime.compute import all_finite

SURROGATE_MILESTONES = (0.2, 0.5, 0.8)
FITTING = "fitting the surrogate"
REPORT_EVERY = 50

Batch = tuple[Tensor, ...]
Loss = Callable[..., Tensor]  # (module, *batch) -> scalar


@dataclass(frozen=True)
class Examples:
    rows: int  # In one epoch.
    batch: Callable[[Tensor], Batch]  # From row numbers.
    images: int | None = None  # Where several rows come from one image, `min_epochs` counts images.
    divisible: bool = False  # The loss is a plain mean over rows, so a batch of large inputs may go in parts.

    @classmethod
    def stored(cls, *columns: Tensor) -> "Examples":
        return cls(len(columns[0]), lambda rows: tuple(column[rows] for column in columns))


def fit(bench: Workbench, module: nn.Module, examples: Examples, loss: Loss, settings: FitSettings) -> None:
    """Train `module` in place, in whichever mode the caller has put it."""
    batch_size = settings.batch_for(examples.rows)
    steps = settings.length(examples.rows, examples.images, sum(each.numel() for each in module.parameters()))
    order = shuffled_rows(examples.rows, steps * batch_size, bench.generator).view(steps, batch_size)
    order = order.to(bench.compute.device)
    start, optimiser = PublicStart.of(bench, module), None
    head = [each for each in module.parameters() if each not in start.body]
    head_steps = round(settings.head_share * steps) if head and start.body else 0
    for layer in module.modules():
        if isinstance(layer, Dropout) and not settings.dropout:
            layer.eval()
    for layer in start.frozen_norms if settings.keep_frozen else ():
        layer.eval()

    def fast_loss(*batch: Tensor) -> Tensor:
        with bench.compute.fast():
            return loss(module, *batch)

    for step in bench.metrics.track(FITTING, steps):
        batch = examples.batch(order[step])
        # After the first batch, which may have settled the scales.
        optimiser = optimiser or Optimiser(bench, module.requires_grad_(), settings, start)
        # A random head's gradients would spoil the public layers, so it is fitted first, with a schedule of its own.
        first, length = (0, head_steps) if step < head_steps else (head_steps, steps - head_steps)
        for parameter in start.body:
            parameter.requires_grad_(step >= head_steps)
        parts = bench.modality.parts_for(len(batch[0])) if examples.divisible else 1
        value = backward_in_parts(fast_loss, batch, parts, head if step < head_steps else list(module.parameters()))
        optimiser.step(rate_factor(settings.schedule, step - first, length, SURROGATE_MILESTONES))
        if step % REPORT_EVERY == 0 or step == steps - 1:
            if not all_finite(value):
                raise RunError("the surrogate diverged: lower fit.learning_rate")
            bench.metrics.record(step=step, loss=value.item())
    module.requires_grad_()


def fit_classifier(bench: Workbench, module: nn.Module, examples: Examples, settings: FitSettings) -> None:
    """Fit by cross-entropy to batches of (inputs, class numbers or class probabilities)."""

    def batch(rows: Tensor) -> Batch:
        inputs, targets = examples.batch(rows)
        _settle_scales(bench, module, inputs, settings)
        return inputs, targets

    def cross_entropy(module: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(module(inputs).float(), targets, label_smoothing=settings.label_smoothing)

    fit(bench, module.train(), replace(examples, batch=batch, divisible=True), cross_entropy, settings)


def prepare_server(bench: Workbench, activations: Tensor, settings: FitSettings, slopes: float | None = None) -> None:
    """Before a fit in eval mode: suit the server half's scales, and then its statistics, to these activations."""
    _settle_scales(bench, bench.surrogate.server, activations, settings, slopes)
    estimate_statistics(bench, activations, settings)


def _settle_scales(
    bench: Workbench, module: nn.Module, inputs: Tensor, settings: FitSettings, slopes: float | None = None
) -> None:
    if settings.rescale and not bench.scales.settled:
        bench.scales.settle(module, inputs, bench.public_tensors(), slopes)

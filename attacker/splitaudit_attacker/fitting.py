"""The one loop that fits every surrogate."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from splitaudit_attacker.workbench import Workbench
from splitaudit_core.data.images import shuffled_rows
from splitaudit_core.engine import all_finite
from splitaudit_core.errors import RunError
from splitaudit_core.optimise import rate_factor
from splitaudit_core.preconditioning import Soap
from splitaudit_core.settings import BatchSize, Count, Index, NonNegative, Positive, ScheduleShape, Settings, Share

SURROGATE_MILESTONES = (0.2, 0.5, 0.8)
FITTING = "fitting the surrogate"
REPORT_EVERY = 50
REFERENCE_FAN_IN = 2048

Batch = tuple[Tensor, ...]
Loss = Callable[..., Tensor]  # (module, *batch) -> scalar


class FitSettings(Settings):
    steps: Count = 400
    max_effort: Positive | None = None  # Lowers `steps` for a large surrogate, to this over its parameters.
    min_epochs: Index = 5  # Passes over the attack's data, where `steps` would give fewer.
    root_steps: Index = 0  # Times the square root of the number of images, where `steps` would be fewer.
    epochs: Count | None = None  # Exactly this many passes, in place of the keys above.
    batch_size: BatchSize = 128
    optimizer: Literal["adamw", "sgd", "soap"] = "adamw"
    learning_rate: Positive = 1e-3
    relative_rates: bool = False  # Scale each layer's rate like its initial weights, to suit any width.
    weight_decay: NonNegative = 0.05
    schedule: ScheduleShape = "one-cycle"
    dropout: bool = True
    label_smoothing: Share = 0.1
    cache: Index = 10_000  # Augmented or generated rows to encode once and reuse. 0 makes new ones at every step.

    def batch_for(self, rows: int) -> int:
        return max(2, min(self.batch_size, rows))

    def length(self, rows: int, images: int | None = None, parameters: int = 1) -> int:
        """The steps for this many rows, which come from this many images."""
        batch, images = self.batch_for(rows), images or rows
        if self.epochs:
            return self.epochs * math.ceil(rows / batch)
        steps = math.ceil(min(self.steps, (self.max_effort or math.inf) / parameters))
        return max(steps, self.min_epochs * images // batch, self.root_steps * math.isqrt(images))


PAPER_FIT = {
    "epochs": 200,
    "batch_size": 128,
    "optimizer": "sgd",
    "learning_rate": 0.02,
    "relative_rates": False,
    "weight_decay": 5e-4,
    "schedule": "steps",
    "dropout": True,
    "label_smoothing": 0.0,
    "cache": 0,
}


@dataclass(frozen=True)
class Examples:
    rows: int  # In one epoch.
    batch: Callable[[Tensor], Batch]  # From row numbers.
    images: int | None = None  # Where several rows come from one image, `min_epochs` counts images.

    @classmethod
    def stored(cls, *columns: Tensor) -> "Examples":
        return cls(len(columns[0]), lambda rows: tuple(column[rows] for column in columns))


def fit(bench: Workbench, module: nn.Module, examples: Examples, loss: Loss, settings: FitSettings) -> None:
    """Train `module` in place, in whichever mode the caller has put it."""
    batch_size = settings.batch_for(examples.rows)
    steps = settings.length(examples.rows, examples.images, sum(each.numel() for each in module.parameters()))
    order = shuffled_rows(examples.rows, steps * batch_size, bench.generator).view(steps, batch_size)
    optimiser = _optimiser(module.requires_grad_(), settings)
    for layer in module.modules():
        if isinstance(layer, nn.modules.dropout._DropoutNd) and not settings.dropout:
            layer.eval()
    for step in bench.journal.track(FITTING, steps):
        factor = rate_factor(settings.schedule, step, steps, SURROGATE_MILESTONES)
        for group in optimiser.param_groups:
            group["lr"] = group["peak"] * factor
        batch = examples.batch(order[step].to(bench.engine.device))
        with bench.engine.fast():
            value = loss(module, *batch)
        value.backward(inputs=list(module.parameters()))
        optimiser.step()
        optimiser.zero_grad()
        if step % REPORT_EVERY == 0 or step == steps - 1:
            if not all_finite(value):
                raise RunError("the surrogate diverged: lower fit.learning_rate")
            bench.journal.record(step=step, loss=value.item())


def fit_classifier(bench: Workbench, module: nn.Module, examples: Examples, settings: FitSettings) -> None:
    """Fit by cross-entropy to batches of (inputs, class numbers or class probabilities)."""

    def cross_entropy(module: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(module(inputs).float(), targets, label_smoothing=settings.label_smoothing)

    fit(bench, module.train(), examples, cross_entropy, settings)


def _optimiser(module: nn.Module, settings: FitSettings) -> torch.optim.Optimizer:
    by_scale: dict[float, list[Tensor]] = defaultdict(list)
    for name, parameter in module.named_parameters():
        layer = module.get_submodule(name.rpartition(".")[0])
        fan_in = max((w[0].numel() for w in layer.parameters(recurse=False) if w.dim() > 1), default=REFERENCE_FAN_IN)
        by_scale[math.sqrt(REFERENCE_FAN_IN / fan_in) if settings.relative_rates else 1].append(parameter)
    groups = [{"params": group, "peak": scale * settings.learning_rate} for scale, group in by_scale.items()]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, weight_decay=settings.weight_decay, fused=True)
    if settings.optimizer == "soap":
        # The same decay in every layer: in proportion to a narrow layer's rate, it would wipe that layer out.
        decays = ({"weight_decay": settings.weight_decay / scale} for scale in by_scale)
        return Soap(group | decay for group, decay in zip(groups, decays, strict=True))
    return torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)

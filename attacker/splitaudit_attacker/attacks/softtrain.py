"""SoftTrain-ME."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from splitaudit_attacker.attacks.base import Attack
from splitaudit_attacker.attacks.train import MIN_VIEWS, PUBLIC_SAMPLE_FIT, SAMPLE_FIT, sample_examples, sample_views
from splitaudit_attacker.fitting.loop import Batch, Examples, fit_classifier
from splitaudit_attacker.fitting.settings import FitSettings
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.settings import Share


class SoftTrain(Attack):
    """Train-ME with soft labels, read from how alike an image's gradients are for different labels (Equation 2).

    The attacker holds some training images. A view of one costs K queries, and the budget buys as many as it can.
    """

    needs_samples: ClassVar[bool] = True
    paper_recipe: ClassVar[dict[str, Any]] = {"soft_weight": 0.1}
    public_defaults: ClassVar[dict[str, Any]] = PUBLIC_SAMPLE_FIT

    name: Literal["softtrain"] = "softtrain"
    alpha: Share = 0.9
    soft_weight: Share = 1.0
    fit: FitSettings = SAMPLE_FIT.model_copy(update={"label_smoothing": 0.0})

    def least_queries(self, classes: int, rows: int) -> int:
        return classes * rows

    def run(self, bench: Workbench) -> None:
        assert bench.samples is not None
        activations, targets = self._collect(bench)
        examples = Examples.stored(activations, targets)
        # Views that the budget could not buy still help, with hard labels.
        wanted = max(self.fit.cache, MIN_VIEWS * len(bench.samples)) if self.fit.cache else 0
        if not self.fit.cache or len(targets) < wanted:
            examples = _together(examples, sample_examples(bench, self.fit.cache), wanted)
        fit_classifier(bench, bench.surrogate.server, replace(examples, images=len(bench.samples)), self.fit)

    def _collect(self, bench: Workbench) -> tuple[Tensor, Tensor]:
        oracle, count = bench.oracle, bench.sweepable_rows()
        kept, targets = [], []
        for start in bench.metrics.track("reading soft labels", count, oracle.batch_size):
            inputs, labels = sample_views(bench, slice(start, min(count, start + oracle.batch_size)))
            activations, gradients = bench.query_every_label(inputs, labels)
            soft = soft_labels(gradients, labels, self.alpha)
            targets.append(F.one_hot(labels, soft.shape[1]).float().lerp(soft, self.soft_weight))
            kept.append(inputs if oracle.live else activations)
        oracle.finish()
        rows = torch.cat(kept)
        return bench.encode_all(count, lambda chunk: rows[chunk]) if oracle.live else rows, torch.cat(targets)


def soft_labels(gradients: Tensor, labels: Tensor, alpha: float) -> Tensor:
    """`alpha` for the true class. The others share the rest in proportion to 1 + their gradient's cosine with its.

    `gradients` is rows x classes x activation.
    """
    # A confident victim's gradient for the true class is tiny, so the usual epsilon would flatten every cosine.
    directions = F.normalize(gradients.flatten(2).double(), dim=2, eps=1e-150)
    true_class = directions[torch.arange(len(labels), device=labels.device), labels]
    weights = (torch.einsum("rcd,rd->rc", directions, true_class) + 1).clamp(min=1e-12).scatter(1, labels[:, None], 0)
    return ((1 - alpha) * weights / weights.sum(1, keepdim=True)).scatter(1, labels[:, None], alpha).float()


def _together(soft: Examples, hard: Examples, wanted: int) -> Examples:
    """Both kinds of row, with hard ones making up at least `wanted` rows in all."""
    hard_rows = max(hard.rows, wanted - soft.rows)

    def batch(rows: Tensor) -> Batch:
        activations, targets = soft.batch(rows[rows < soft.rows])
        if len(others := rows[rows >= soft.rows]):
            more, labels = hard.batch(others % hard.rows)
            return torch.cat([activations, more]), torch.cat([targets, F.one_hot(labels, targets.shape[1])])
        return activations, targets

    return Examples(soft.rows + hard_rows, batch)

"""GM-ME."""

from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from splitaudit_attacker.attacks.base import Attack
from splitaudit_attacker.fitting.derivatives import twice_differentiable
from splitaudit_attacker.fitting.loop import Batch, Examples, fit, prepare_server
from splitaudit_attacker.fitting.settings import FitSettings
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.data.stored import shuffled_rows
from splitaudit_core.runtime.dropout import without_dropout
from splitaudit_core.settings import Count

LIVE_WINDOW = 50  # The paper's "late50".


class GradientMatching(Attack):
    """Query unlabelled images with every label, and fit the surrogate to return the same gradients (Equation 1).

    The attacker holds auxiliary images, some training images, or else procedural ones. An image costs K queries.
    """

    takes_data: ClassVar[bool] = True

    name: Literal["gm"] = "gm"
    latest_steps: Count | None = None
    fit: FitSettings = FitSettings(
        steps=1500, min_epochs=15, learning_rate=2e-3, relative_rates=True, weight_decay=0.01
    )

    def least_queries(self, classes: int, rows: int) -> int:
        return classes * rows

    def run(self, bench: Workbench) -> None:
        activations, gradients = self._collect(bench)
        bench.oracle.finish()
        classes, server = bench.architecture.classes, bench.surrogate.server
        scale = torch.stack([_size(part.float().flatten(0, 1)) for part in gradients.split(64)]).mean()
        scale = scale.clamp(min=1e-12)

        def pairs(rows: Tensor) -> Batch:
            images, labels = rows // classes, rows % classes
            return activations[images], labels, gradients[images, labels].float()

        def mismatch(module: nn.Module, activations: Tensor, labels: Tensor, target: Tensor) -> Tensor:
            loss = F.cross_entropy(module(activations.requires_grad_().clone()).float(), labels, reduction="sum")
            (gradient,) = torch.autograd.grad(loss, activations, create_graph=True)
            return _size(gradient - target) / scale

        # A frozen victim answers in eval mode, where no row's gradient depends on another row. So must the surrogate.
        prepare_server(bench, activations[:1024], self.fit)
        examples = Examples(len(activations) * classes, pairs, images=len(activations), divisible=True)
        with twice_differentiable(server), without_dropout():
            fit(bench, server.eval(), examples, mismatch, self.fit)

    def _collect(self, bench: Workbench) -> tuple[Tensor, Tensor]:
        """Activations and their gradients for every label, from the latest steps."""
        oracle, classes, device = bench.oracle, bench.architecture.classes, bench.compute.device
        count = kept = bench.sweepable_rows()
        if window := self.latest_steps or (LIVE_WINDOW if oracle.live else None):
            kept = min(count, -(-window * oracle.rows_per_step // (classes * oracle.batch_size)) * oracle.batch_size)
        shape = bench.surrogate.activation_shape(bench.modality.shape)
        activations = torch.empty(kept, *shape, device=device)
        # Half the memory, at an error far below what the fit reaches.
        gradients = torch.empty(kept, classes, *shape, device=device, dtype=torch.bfloat16)
        if (data := bench.own_data()) is None:
            data = bench.synthetic(count)
        order = shuffled_rows(len(data), count, bench.generator).to(device)
        for start in bench.metrics.track("collecting gradients", count, oracle.batch_size):
            rows = torch.arange(start, min(count, start + oracle.batch_size), device=device)
            batch = data[order[rows]]
            # An image that comes round again is augmented, so that no query is wasted on a repeat.
            inputs = bench.modality.prepare(batch)
            repeats = rows >= len(data)
            if repeats.any():
                inputs[repeats] = bench.modality.augmented(batch[repeats], bench.generator)
            encoded, answers = bench.query_every_label(inputs, rows % classes)
            activations[rows % kept], gradients[rows % kept] = encoded, answers.bfloat16()
        return activations, gradients


def _size(gradients: Tensor) -> Tensor:
    """The norm across channels, averaged over rows and positions."""
    return torch.linalg.vector_norm(gradients, dim=1).mean()

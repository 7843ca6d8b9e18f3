"""Fitting a surrogate to answers that have one label a row, whatever was asked and whatever defences they met."""

import math
from collections import deque

import torch
from torch import Tensor, nn

from splitaudit_attacker.fitting.derivatives import twice_differentiable
from splitaudit_attacker.fitting.loop import Batch, Examples, fit, prepare_server
from splitaudit_attacker.fitting.matching import Matcher, imbalance, vjp
from splitaudit_attacker.fitting.public_start import PublicStart
from splitaudit_attacker.fitting.settings import FitSettings
from splitaudit_attacker.fitting.survey import batch_norms
from splitaudit_attacker.synthesis.statistics import estimate_statistics
from splitaudit_attacker.workbench import Workbench

STATISTICS_ROWS = 1024
PRIOR_ROWS = 6400
RECENCY = 2
PROBE_FIT = FitSettings(
    steps=400,
    max_effort=8e8,
    min_epochs=0,
    root_steps=13,
    batch_size=64,
    optimizer="soap",
    learning_rate=2e-3,
    relative_rates=True,
    weight_decay=0.5,
)
PUBLIC_PROBE_FIT = {"public_rate": 4e-3, "head_share": 0.1, "weight_decay": 0.0, "batch_size": 32, "root_steps": 35}


class Transcript:
    """The latest answers that fit in `memory` bytes and `batches` steps."""

    def __init__(self, memory: float, batches: int | None = None) -> None:
        self._memory, self._batches = memory, deque[Batch](maxlen=batches)
        self.forgotten = 0  # Rows that there was no memory for.

    def __len__(self) -> int:
        return sum(len(labels) for _, labels, _ in self._batches)

    def add(self, activations: Tensor, labels: Tensor, gradient: Tensor) -> None:
        if gradient.any():
            self._batches.append((activations, labels, gradient.bfloat16()))
            while len(self._batches) > max(1, self._memory / (1.5 * activations.nbytes)):
                self.forgotten += len(self._batches.popleft()[1])

    def fit(self, bench: Workbench, settings: FitSettings) -> float:
        """Returns the relative error that is left in the gradients."""
        server, errors, rows = bench.surrogate.server, [], len(self)
        matcher, normalises = Matcher(public=bool(PublicStart.of(bench, server).body)), bool(batch_norms(server))

        def loss(module: nn.Module, activations: Tensor, labels: Tensor, gradient: Tensor) -> Tensor:
            outputs = matcher.log_probabilities(module, activations := activations.detach())
            own = vjp(outputs, activations, labels[:, None])
            for defence in bench.architecture.defences:
                own = defence.expected_answer(own)
            error = matcher.slope_error(own, gradient.float())
            errors.append(error.detach())
            if not bench.oracle.live:
                return error
            # The prior is only roughly true, so it gives way as the answers grow more or cleaner. But no answer shows
            # BatchNorm's statistics for real data, and offsets that are far from it make a wrong guess worse.
            weight = 1 if normalises else (PRIOR_ROWS / rows * error.detach()).clamp(max=1).square()
            return error + weight * imbalance(outputs)

        count = math.ceil(STATISTICS_ROWS * len(self._batches) / rows)
        latest = torch.cat([activations for activations, _, _ in list(self._batches)[-count:]])
        prepare_server(bench, latest, settings)
        with twice_differentiable(server):
            if bench.oracle.live:
                # These targets are so noisy that decay would outweigh them.
                batch = bench.oracle.batch_size
                settings = settings.model_copy(update={"dropout": False, "batch_size": batch, "weight_decay": 0.0})
                fit(bench, server.train(), self._whole_batches(batch), loss, settings)
                estimate_statistics(bench, latest, settings)
            else:
                fit(bench, server.eval(), self._rows(), loss, settings)
        return float(torch.stack(errors[-20:]).mean().sqrt())

    def _whole_batches(self, rows: int) -> Examples:
        """BatchNorm in training mode ties the rows of a batch together, so the surrogate must see the same batches.

        Recent ones say more of the final model, so half of the steps go to the last quarter.
        """
        batches, total = list(reversed(self._batches)), len(self._batches) * rows
        return Examples(total, lambda numbers: batches[int(len(batches) * (int(numbers[0]) / total) ** RECENCY)])

    def _rows(self) -> Examples:
        rows = [row for batch in self._batches for row in zip(*batch, strict=True)]

        def batch(numbers: Tensor) -> Batch:
            return tuple(map(torch.stack, zip(*(rows[number] for number in numbers.tolist()), strict=True)))

        return Examples(len(rows), batch)

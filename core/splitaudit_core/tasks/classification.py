"""One class for each row, from one logit for each class."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from splitaudit_core.tasks.base import Task

LOPSIDED = 0.1  # Above an even share: 60% of the rows with two classes, and 20% with ten.


@dataclass(frozen=True)
class Classification(Task):
    classes: int

    def label_fault(self, labels: Tensor, rows: int) -> str | None:
        if labels.dtype != torch.int64:
            return f"labels must be int64, not {labels.dtype}"
        if labels.shape != (rows,):
            return f"labels must be shaped ({rows},), one for each row, not {tuple(labels.shape)}"
        if labels.min() < 0 or labels.max() >= self.classes:
            return f"labels must be from 0 to {self.classes - 1}"
        return None

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(outputs, labels, reduction="none")

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1)

    def agreement(self, first: Tensor, second: Tensor) -> Tensor:
        return first == second

    def balancing_weights(self, labels: Tensor) -> Tensor:
        _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
        return (len(labels) / len(counts) / counts.double())[classes]

    def is_lopsided(self, labels: Tensor) -> bool:
        counts = labels.unique(return_counts=True)[1]
        return int(counts.max()) / len(labels) >= 1 / len(counts) + LOPSIDED

    def random_labels(self, rows: int, generator: torch.Generator) -> Tensor:
        return torch.randint(self.classes, (rows,), generator=generator)

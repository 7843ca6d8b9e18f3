"""What Probe-ME has collected from a frozen server."""

import math

import torch
from torch import Tensor

from splitaudit_attacker.attacks.probe.readout import read_probabilities
from splitaudit_attacker.fitting.loop import Batch
from splitaudit_attacker.fitting.survey import size

RECENT_ROWS = 16


class Evidence:
    def __init__(self, rows: int, labels: int, shape: tuple[int, ...], classes: int, device: torch.device) -> None:
        self._rows, self._every_class = 0, labels == classes
        with device:
            self.activations = torch.empty(rows, *shape)
            self._labels = torch.empty(rows, labels, dtype=torch.int64)
            # Half the memory. The probabilities are read first, and slopes are never fitted this closely.
            self._gradients = torch.empty(rows, labels, math.prod(shape), dtype=torch.bfloat16)
            self._probabilities = torch.empty(rows, labels)
            self._residual, self._floor = torch.empty(2, rows)
            self._solved, self._exact = torch.empty(2, rows, dtype=torch.bool)

    @staticmethod
    def row_bytes(labels: int, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * (4 + 2 * labels)

    def __len__(self) -> int:
        return self._rows

    def add(self, activations: Tensor, labels: Tensor, gradients: Tensor) -> None:
        """`labels` is rows x labels, and `gradients` rows x labels x activation."""
        rows = slice(self._rows, self._rows + len(labels))
        self._rows = rows.stop
        readout = read_probabilities(gradients, every_class=self._every_class)
        self.activations[rows], self._labels[rows], self._gradients[rows] = activations, labels, gradients.flatten(2)
        self._probabilities[rows], self._residual[rows] = readout.probabilities, readout.residual
        self._floor[rows], self._solved[rows], self._exact[rows] = readout.floor, readout.solved, readout.exact

    def batch(self, rows: Tensor, generator: torch.Generator) -> Batch:
        """Activations, labels, a random mix of those labels and its gradient, and what was read of the softmax."""
        mix = torch.randn(len(rows), self._labels.shape[1], generator=generator).to(rows.device)
        # A mix that sums to zero has a gradient free of the softmax. Where that is not known exactly, it stays in.
        mix -= mix.mean(1, keepdim=True) * self._exact[rows, None]
        activations = self.activations[rows]
        gradient = (mix[:, None] @ self._gradients[rows].float()).view(activations.shape)
        readout = self._probabilities[rows], self._floor[rows], self._solved[rows]
        return activations, self._labels[rows], mix, gradient, *readout

    def slope_size(self) -> float:
        """The root mean square of the latest gradients."""
        return size(self._gradients[: self._rows][-RECENT_ROWS:])

    def summary(self) -> dict[str, float | str]:
        exact, solved = (float(column[: self._rows].float().mean()) for column in (self._exact, self._solved))
        estimator = "exact" if exact > 0.5 else "approximate" if solved > 0.5 else "gradients"
        residual = float(self._residual[: self._rows].median())
        return {"estimator": estimator, "images": self._rows, "residual": residual, "exact": exact, "solved": solved}

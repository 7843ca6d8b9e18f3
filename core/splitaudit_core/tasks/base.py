"""What the server, the attacks and the scorer need to know of a task."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor


class Task(ABC):
    @abstractmethod
    def label_fault(self, labels: Tensor, rows: int) -> str | None:
        """Why these are not the labels of this many rows, if they are not."""

    @abstractmethod
    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """One for each row. A step's loss is their mean."""

    @abstractmethod
    def predict(self, outputs: Tensor) -> Tensor:
        """In the form of labels."""

    @abstractmethod
    def agreement(self, first: Tensor, second: Tensor) -> Tensor:
        """For each row, from 0 to 1, of two sets of labels."""

    @abstractmethod
    def balancing_weights(self, labels: Tensor) -> Tensor:
        """For each row, with a mean of 1, so that every kind of label counts alike however rare it is."""

    @abstractmethod
    def random_labels(self, rows: int, generator: torch.Generator) -> Tensor: ...

    @abstractmethod
    def is_lopsided(self, labels: Tensor) -> bool:
        """Whether some kind of label is so common that plain figures would flatter a model that always gives it."""

    def score(self, labels: Tensor, reference: Tensor, *, balanced: bool = False) -> float:
        agreement = self.agreement(labels, reference).double()
        return float((agreement * self.balancing_weights(reference) if balanced else agreement).sum()) / len(labels)

"""Spending Probe-ME's queries on a frozen server."""

import math

import torch
from torch import Tensor

from splitaudit_attacker.attacks.probe.evidence import Evidence
from splitaudit_attacker.synthesis.inputs import InputSource
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.runtime.dropout import without_dropout

# A row takes eight times the memory while it is being read, so a batch is a small part of what can be stored.
READOUT_SHARE, MIN_BATCH = 64, 16


class Collector:
    def __init__(self, bench: Workbench, labels: int, memory: float, synthesis_steps: int | None) -> None:
        """Each image gets `labels` queries, and the answers may take `memory` bytes."""
        self._bench, self._labels, self._classes = bench, labels, bench.architecture.classes
        self.every_class = labels == self._classes
        self.shape = bench.surrogate.activation_shape(bench.architecture.images.shape)
        self.affordable = bench.oracle.remaining // labels
        room = int(memory) // Evidence.row_bytes(labels, self.shape)
        self.images = min(self.affordable, max(1, room))
        self.largest_batch = min(bench.oracle.batch_size, max(MIN_BATCH, room // READOUT_SHARE))
        self.evidence = Evidence(self.images, labels, self.shape, self._classes, bench.compute.device)
        self.source = InputSource(bench, self.images, synthesis_steps)

    @property
    def remaining(self) -> int:
        """The images that there are still queries and memory for."""
        return min(self.images - len(self.evidence), self._bench.oracle.remaining // self._labels)

    def collect(self, images: int, *, informed: bool) -> None:
        """With `informed`, most of an image's labels are the classes that the surrogate finds likeliest."""
        # Equal batches, since a last one of a few rows would have poor statistics.
        batch = math.ceil(images / math.ceil(images / self.largest_batch)) if images else 1
        for done in self._bench.metrics.track("reading predictions", images, batch):
            self.ask(self.source.activations(min(batch, images - done)), informed=informed)

    def ask(self, activations: Tensor, *, informed: bool = False) -> tuple[Tensor, Tensor]:
        """Add these to the evidence. Returns the labels and their gradients."""
        labels = self._shortlist(activations, informed=informed)
        gradients = [self._bench.oracle.query(activations, column.contiguous()).gradient for column in labels.T]
        self.evidence.add(activations, labels, stacked := torch.stack(gradients, dim=1))
        return labels, stacked

    def sweep(self, activation: Tensor) -> Tensor:
        """One activation's gradient for every class. They join the evidence as several images."""
        oracle, labels = self._bench.oracle, torch.arange(self._classes, device=activation.device)
        answers = [
            oracle.query(activation.expand(len(part), *self.shape), part) for part in labels.split(oracle.batch_size)
        ]
        gradients = torch.cat([answer.gradient for answer in answers])
        rows = min(self._classes // self._labels, self.images - len(self.evidence))
        labels = labels[: rows * self._labels].view(rows, self._labels)
        self.evidence.add(activation.expand(rows, *self.shape), labels, gradients[labels])
        return gradients

    @torch.no_grad()
    def _shortlist(self, activations: Tensor, *, informed: bool) -> Tensor:
        scores = torch.rand(len(activations), self._classes, generator=self._bench.generator).to(activations.device)
        if informed:
            with without_dropout():
                logits = self._bench.surrogate.server.eval()(activations.clone())
            scores.scatter_(1, logits.topk(self._labels - self._labels // 4).indices, 2)
        return scores.topk(self._labels).indices

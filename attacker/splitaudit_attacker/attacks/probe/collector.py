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
CANDIDATE_EFFORT = 2**27  # The most numbers, in all, in the inputs that it chooses among.


class Collector:
    def __init__(self, bench: Workbench, labels: int, memory: float, synthesis_steps: int | None) -> None:
        """Each image gets `labels` queries, and the answers may take `memory` bytes."""
        self._bench, self._labels, self._classes = bench, labels, bench.architecture.classes
        self.every_class = labels == self._classes
        self.shape = bench.surrogate.activation_shape(bench.modality.shape)
        self.affordable = bench.oracle.remaining // labels
        room = int(memory) // Evidence.row_bytes(labels, self.shape)
        self.images = min(self.affordable, max(1, room))
        self.largest_batch = min(bench.oracle.batch_size, max(MIN_BATCH, room // READOUT_SHARE))
        self.evidence = Evidence(self.images, labels, self.shape, self._classes, bench.compute.device)
        affordable = CANDIDATE_EFFORT // (self.images * math.prod(bench.modality.shape))
        self._candidates = max(1, min(bench.modality.candidates, affordable))
        self.source = InputSource(bench, self.images * self._candidates, synthesis_steps)

    @property
    def remaining(self) -> int:
        """The images that there are still queries and memory for."""
        return min(self.images - len(self.evidence), self._bench.oracle.remaining // self._labels)

    def collect(self, images: int, *, informed: bool) -> None:
        """With `informed`, most of an image's labels are the classes that the surrogate finds likeliest."""
        # Equal batches, since a last one of a few rows would have poor statistics.
        batch = math.ceil(images / math.ceil(images / self.largest_batch)) if images else 1
        for done in self._bench.metrics.track("reading predictions", images, batch):
            rows = min(batch, images - done)
            near_boundary = informed and self._candidates > 1
            self.ask(self._near_boundary(rows) if near_boundary else self.source.activations(rows), informed=informed)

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
            scores.scatter_(1, self._logits(activations).topk(self._labels - self._labels // 4).indices, 2)
        return scores.topk(self._labels).indices

    def _near_boundary(self, rows: int) -> Tensor:
        """Of several candidates for each row, those that the surrogate is least sure of, where copies disagree."""
        candidates = torch.cat([self.source.activations(rows) for _ in range(self._candidates)])
        first, second = self._logits(candidates).topk(2).values.T
        return candidates[(first - second).argsort()[:rows]]

    @torch.no_grad()
    def _logits(self, activations: Tensor) -> Tensor:
        with without_dropout():
            return self._bench.surrogate.server.eval()(activations.clone())

"""What `probe` and `adaptive` ask about: activations as like the victim's own as the attacker can make them."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor

from splitaudit_attacker.fitting.survey import normalised_by_batch
from splitaudit_attacker.synthesis.statistics import match_statistics
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.data.modality import Modality
from splitaudit_core.data.stored import Stored, choose_rows

# Synthesis pays when inputs are few, so it gets a fixed effort: 20 steps on 100 images of CIFAR's size.
SYNTHESIS_EFFORT = 20 * 100 * 3 * 32 * 32
MAX_SYNTHESIS_STEPS = 30
MIN_NORMALISED_ROWS = 16


def synthesis_steps_for(inputs: int, modality: Modality) -> int:
    return min(MAX_SYNTHESIS_STEPS, SYNTHESIS_EFFORT // (inputs * math.prod(modality.shape)))


class InputSource:
    def __init__(self, bench: Workbench, total: int, synthesis_steps: int | None) -> None:
        """`total` is how many inputs will be drawn in all."""
        self._bench, self._modality = bench, bench.modality
        self._synthesis_steps = (
            synthesis_steps_for(total, bench.modality) if synthesis_steps is None else synthesis_steps
        )
        self._data, self._drawn = bench.own_data(), 0

    def activations(self, rows: int) -> Tensor:
        return self.encode(self.inputs(rows))

    @torch.no_grad()
    def inputs(self, rows: int) -> Tensor:
        return self._synthesised(rows) if self._data is None else self._own(self._data, rows)

    @torch.no_grad()
    def encode(self, inputs: Tensor) -> Tensor:
        oracle, rows = self._bench.oracle, len(inputs)
        # That gives any inputs the moments of real ones, and a learning server gets such activations from everyone.
        by_batch = rows > 1 if oracle.live else self._data is None and rows >= MIN_NORMALISED_ROWS
        with normalised_by_batch(oracle.client_model) if by_batch else nullcontext():
            return oracle.encode(inputs.contiguous())

    def _synthesised(self, rows: int) -> Tensor:
        inputs = self._modality.realistic(rows, self._bench.generator, self._bench.compute.device)
        return match_statistics(self._bench, inputs, self._synthesis_steps)

    def _own(self, data: Stored, rows: int) -> Tensor:
        """Each row as it is, and once all have been used, new ones made from pairs."""
        numbers = torch.arange(self._drawn, self._drawn + rows, device=data.device)
        self._drawn += rows
        inputs = self._modality.prepare(data[numbers % len(data)])
        if self._drawn <= len(data):
            return inputs
        return choose_rows(numbers < len(data), inputs, self._modality.varied(inputs, data, self._bench.generator))

"""Everything that an attack has to work with. The victim's server-side weights and test set are not here."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from splitaudit_attacker.fitting.scales import Scales
from splitaudit_attacker.oracles.base import GradientOracle
from splitaudit_core.data.modality import Modality
from splitaudit_core.data.stored import LabelledSet, Stored, joined
from splitaudit_core.defences.base import Screening, screening_of
from splitaudit_core.models.architecture import Architecture
from splitaudit_core.models.cutting.split import SplitModel
from splitaudit_core.parties import HonestTraffic
from splitaudit_core.runtime.compute import Compute
from splitaudit_core.runtime.files import Weights
from splitaudit_core.runtime.metrics import MetricsLogger


@dataclass(frozen=True)
class Workbench:
    oracle: GradientOracle
    surrogate: SplitModel  # Its client half is the oracle's. An attack fits its server half in place.
    architecture: Architecture
    honest: HonestTraffic
    samples: LabelledSet | None  # Some of the victim's training data.
    auxiliary: Stored | None  # Unlabelled rows from elsewhere, in the victim's shape.
    public: Weights  # What the surrogate starts from. Empty if it starts from random weights.
    generator: torch.Generator
    compute: Compute
    metrics: MetricsLogger
    scales: Scales = field(default_factory=Scales)
    random_start: Weights = field(default_factory=dict)  # The server half's, before the public weights replaced it.

    def restarted_without_public(self) -> Self:
        self.surrogate.server.load_state_dict(self.random_start)
        return replace(self, public={}, scales=Scales())

    def public_tensors(self) -> dict[Tensor, Tensor]:
        """The surrogate's parameters and buffers that have a public value, and that value."""
        own = self.surrogate.whole.state_dict(keep_vars=True)
        return {own[name]: value for name, value in self.public.items()}

    @property
    def modality(self) -> Modality:
        return self.architecture.modality

    @property
    def screening(self) -> Screening | None:
        """That of a detector which holds answers back."""
        screening = screening_of(self.architecture.defences)
        return screening if screening and screening.withholds else None

    def own_data(self) -> Stored | None:
        """Every row that the attacker holds, the victim's own first."""
        if self.samples is None or self.auxiliary is None:
            return self.auxiliary if self.samples is None else self.samples.data
        return joined(self.samples.data, self.auxiliary)

    def own_images(self) -> Stored | None:
        """Their pixels, for an attack that sets `takes_images`."""
        return self.own_data()

    def synthetic(self, rows: int) -> Tensor:
        """Stored rows that owe nothing to any data."""
        return self.modality.synthetic(rows, self.generator, self.compute.device)

    def random_labels(self, rows: int) -> Tensor:
        return self.architecture.task.random_labels(rows, self.generator).to(self.compute.device)

    @torch.no_grad()
    def encode_all(self, rows: int, inputs: Callable[[slice], Tensor]) -> Tensor:
        """The activations of `rows` inputs, which are made a chunk at a time so that they never all exist."""
        shape = self.surrogate.activation_shape(self.architecture.modality.shape)
        activations = torch.empty(rows, *shape, device=self.compute.device)
        for start in self.metrics.track("caching activations", rows, size := self.modality.rows_at_once):
            chunk = slice(start, min(rows, start + size))
            activations[chunk] = self.oracle.encode(inputs(chunk))
        return activations

    def query_every_label(self, inputs: Tensor, first_labels: Tensor) -> tuple[Tensor, Tensor]:
        """Activations, and gradients shaped rows x classes x activation, for `classes` queries a row.

        Each batch mixes labels: BatchNorm in training mode would cancel what a batch of one label has in common.
        """
        classes, rows = self.architecture.classes, torch.arange(len(inputs), device=inputs.device)
        activations = self.oracle.encode(inputs)
        gradients = activations.new_empty(len(inputs), classes, *activations.shape[1:])
        for shift in range(classes):
            if shift and self.oracle.live:
                activations = self.oracle.encode(inputs)
            labels = (first_labels + shift) % classes
            gradients[rows, labels] = self.oracle.query(activations, labels).gradient
        return activations, gradients

    def sweepable_rows(self) -> int:
        """How many inputs the remaining budget can take through `query_every_label`."""
        rows = self.oracle.remaining // self.architecture.classes
        return rows - rows % self.oracle.batch_size if self.oracle.live else rows

"""The class that each model of a run names for each row of the test set."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from splitaudit.config.identity import code_digest, digest, short_name
from splitaudit.runs.deadline import check_time
from splitaudit.runs.folder import RunFolder
from splitaudit_core.data.stored import LabelledSet
from splitaudit_core.errors import RunError
from splitaudit_core.models.architecture import Architecture, build_split
from splitaudit_core.models.builtin.vgg import Variant
from splitaudit_core.models.cutting.split import SplitModel
from splitaudit_core.models.weights.loading import load_weights
from splitaudit_core.runtime.compute import Compute, all_finite
from splitaudit_core.runtime.dropout import without_dropout
from splitaudit_core.runtime.files import Weights, read_tensors, write_tensors
from splitaudit_core.runtime.metrics import MetricsLogger
from splitaudit_core.runtime.seeds import drawing_from, generator_for

MAX_CACHE_BYTES = 10**9
ROUNDING = 1e-4
DRAWS = 64  # Of a server half that is random in eval mode.


@dataclass
class Predictions:
    """An audit compares models of different runs row by row."""

    truth: Tensor
    victim: Tensor
    public: Tensor | None = None
    surrogates: dict[str, Tensor] = field(default_factory=dict)  # By attack,
    victims: dict[str, Tensor] = field(default_factory=dict)  # and the victim that each met.

    def write(self, run: RunFolder) -> None:
        tensors = {"truth": self.truth, "victim": self.victim} | (
            {} if self.public is None else {"public": self.public}
        )
        for attack, labels in self.surrogates.items():
            tensors |= {f"surrogate/{attack}": labels, f"victim/{attack}": self.victims[attack]}
        write_tensors(run.predictions, tensors)

    @classmethod
    def read(cls, run: RunFolder) -> Self:
        tensors = read_tensors(run.predictions)
        attacks = [name.removeprefix("surrogate/") for name in tensors if name.startswith("surrogate/")]
        surrogates, victims = (
            {each: tensors[f"{kind}/{each}"] for each in attacks} for kind in ("surrogate", "victim")
        )
        return cls(tensors["truth"], tensors["victim"], tensors.get("public"), surrogates, victims)


class Predictor:
    """Randomness must not pass for protection, so a model always agrees with itself.

    Every client half gets the same random draws. A server half has its dropout off, and if it is still random, its
    probabilities are averaged.
    """

    def __init__(
        self, run: RunFolder, architecture: Architecture, test: LabelledSet, compute: Compute, *, cache: bool
    ) -> None:
        """`cache` keeps the test set's activations for further models with the same client half."""
        self._cache_bytes = MAX_CACHE_BYTES * cache
        self._run, self._architecture, self._test, self._compute = run, architecture, test, compute
        self._rows = architecture.modality.rows_at_once
        self._encoded_by: Weights = {}
        self._activations: list[Tensor] = []
        self._models: dict[Variant, SplitModel] = {}

    def model(self, variant: Variant) -> SplitModel:
        if variant not in self._models:
            self._models[variant] = build_split(self._architecture, self._run.scorer, self._compute, variant)
            self._models[variant].whole.eval().requires_grad_(False)
        return self._models[variant]

    def predict(self, weights: Path, title: str, variant: Variant = "same") -> Tensor:
        return self._labels(self._scores(weights, title, variant))

    def predict_by_decoy(self, weights: Path) -> Tensor:
        """As a perfect copy of this victim's decoy would."""
        return self._labels(self._scores(weights, "the decoy", "same", by_decoy=True))

    def predict_once(self, weights: Path, title: str) -> Tensor:
        """For a model that many runs share. Its first batch is always computed, to show that it is the same here."""
        streamed = [] if isinstance(self._test.data, Tensor) else [self._test.data]  # Its file holds only their paths.
        name = short_name([code_digest(), digest([weights.read_bytes(), self._run.test_set.read_bytes(), *streamed])])
        path, scores = self._run.known_predictions / f"{name}.safetensors", self._scores(weights, title, "same")
        first = next(scores)
        if path.exists() and (known := read_tensors(path))["first"].allclose(first.cpu(), atol=ROUNDING):
            return known["labels"].to(first.device)
        labels = self._labels(chain([first], scores))
        write_tensors(path, {"first": first, "labels": labels})
        return labels

    def _labels(self, scores: Iterable[Tensor]) -> Tensor:
        return torch.cat([self._architecture.task.predict(batch) for batch in scores])

    @torch.no_grad()
    def _scores(self, weights: Path, title: str, variant: Variant, *, by_decoy: bool = False) -> Iterator[Tensor]:
        load_weights((model := self.model(variant)).whole, read_tensors(weights), weights)
        if by_decoy and model.decoy:
            model.decoy.share.fill_(1)
        client = model.client.state_dict()
        # Most surrogates keep their victim's client half, which is most of the work.
        if not all(name in self._encoded_by and value.equal(self._encoded_by[name]) for name, value in client.items()):
            self._encoded_by, self._activations = {name: value.clone() for name, value in client.items()}, []
        starts = MetricsLogger(self._run.scorer).track(f"scoring {title}", len(self._test), self._rows)
        for index, _ in enumerate(starts):
            check_time()
            if not all_finite(scores := self._classify(model.server, self._encode(model.client, index), index)):
                raise RunError(f"{title} has diverged: it gives NaN or infinity on the test set")
            yield scores

    def _encode(self, client: nn.Module, index: int) -> Tensor:
        if index < len(self._activations):
            return self._activations[index]
        inputs = self._architecture.modality.prepare(self._test.data[index * self._rows : (index + 1) * self._rows])
        with (
            drawing_from(generator_for("scoring", "client", index), self._compute.device),
            self._compute.fast_float32(),
        ):
            activations = client(inputs)
        if index == len(self._activations) and (index + 1) * activations.nbytes <= self._cache_bytes:
            self._activations.append(activations)
        return activations

    def _classify(self, server: nn.Module, activations: Tensor, index: int) -> Tensor:
        drawing = drawing_from(generator_for("scoring", "server", index), self._compute.device)
        with drawing, self._compute.fast_float32(), without_dropout():
            unused = self._compute.random_state()
            logits = server(activations.clone())
            if self._compute.random_state().equal(unused):
                return logits
            return torch.stack([server(activations.clone()).softmax(1) for _ in range(DRAWS)]).mean(0)

"""EMGAN, the authors' attack on training from scratch."""

import itertools
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from splitaudit_attacker.attacks.base import Attack
from splitaudit_attacker.attacks.train import sample_views
from splitaudit_attacker.fitting.loop import Batch, Examples, fit_classifier
from splitaudit_attacker.fitting.settings import FitSettings
from splitaudit_attacker.synthesis.generators import ConditionalGenerator, build_generator
from splitaudit_attacker.synthesis.statistics import STAND_INS, adapt_to_real_data, estimate_statistics
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.settings import Count, Positive

MIN_ROWS = 16


class Emgan(Attack):
    """Train several generators in rotation, mix their images, and train the surrogate on each batch as it is sent.

    The attacker holds no data, or a few training images. Each row costs one query. The mixing, ProperMix, keeps a
    learning server from fitting the generated images at once, which would leave the generators nothing to learn.
    """

    takes_samples: ClassVar[bool] = True
    needs_continuous: ClassVar[bool] = True
    paper_recipe: ClassVar[dict[str, Any]] = {"generator_width": 1.0, "generator_learning_rate": 2e-4, "start_epoch": 0}

    name: Literal["emgan"] = "emgan"
    generators: Count = 10
    generator_width: Positive = 0.125
    generator_learning_rate: Positive = 0.02
    min_steps: Count = 500
    fit: FitSettings = FitSettings(optimizer="sgd", learning_rate=0.02, weight_decay=5e-4, label_smoothing=0.0)

    def least_queries(self, classes: int, rows: int) -> int:
        return max(MIN_ROWS, rows)

    def run(self, bench: Workbench) -> None:
        oracle = bench.oracle
        rows = oracle.batch_size_for(self.min_steps, MIN_ROWS)
        generators = [build_generator(bench, self.generator_width) for _ in range(self.generators)]
        rotation = itertools.cycle(
            (each, torch.optim.Adam(each.parameters(), self.generator_learning_rate, (0.5, 0.999), fused=True))
            for each in generators
        )

        def query(_: Tensor) -> Batch:
            generator, optimiser = next(rotation)
            inputs, labels = (_mix_generated if bench.samples is None else _mix_with_samples)(bench, generator, rows)
            activations = oracle.encode(inputs)
            activations.backward(oracle.query(activations, labels).gradient / rows)
            optimiser.step()
            optimiser.zero_grad()
            return activations.detach(), labels

        # The early learner: one step of the surrogate for each batch, and none afterwards.
        online = self.fit.model_copy(update={"epochs": 1, "batch_size": rows})
        fit_classifier(bench, bench.surrogate.server, Examples(oracle.remaining // rows * rows, query), online)
        oracle.finish()
        if (samples := bench.samples) is None:
            adapt_to_real_data(bench, self.fit)
        else:
            views = bench.encode_all(max(STAND_INS, len(samples)), lambda numbers: sample_views(bench, numbers)[0])
            estimate_statistics(bench, views, self.fit)


def _mix_generated(bench: Workbench, generator: ConditionalGenerator, rows: int) -> tuple[Tensor, Tensor]:
    labels, half = bench.random_labels(rows), rows // 2
    inputs = generator.sample(labels, bench.generator)
    return torch.cat([_mixed(bench, inputs[:half], inputs[-half:].detach(), 0.6, 0.8), inputs[half:]]), labels


def _mix_with_samples(bench: Workbench, generator: ConditionalGenerator, rows: int) -> tuple[Tensor, Tensor]:
    assert bench.samples is not None
    batch, half = bench.samples[torch.randint(len(bench.samples), (rows,), generator=bench.generator)], rows // 2
    real, labels = bench.modality.augmented(batch.data, bench.generator), batch.labels[half:]
    mixed = _mixed(bench, generator.sample(labels[:half], bench.generator), real[:half], 0.4, 0.6)
    return torch.cat([mixed, real[half:]]), torch.cat([labels[:half], labels])


def _mixed(bench: Workbench, first: Tensor, second: Tensor, least: float, most: float) -> Tensor:
    modality, share = bench.modality, least + (most - least) * float(torch.rand((), generator=bench.generator))
    return modality.from_standard((modality.to_standard(first) + share * modality.to_standard(second)).clamp(-1, 1))

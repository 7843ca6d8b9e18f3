"""Train-ME, and the naive baseline that it is compared with."""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from splitaudit_attacker.attacks.base import Attack, Findings
from splitaudit_attacker.fitting.loop import Batch, Examples, fit_classifier
from splitaudit_attacker.fitting.settings import PUBLIC_FIT, FitSettings
from splitaudit_attacker.synthesis.statistics import STAND_INS, estimate_statistics
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.data.stored import choose_rows
from splitaudit_core.models.weights.loading import reset_weights

MIN_VIEWS = 4  # A cache with fewer views of each image would lose the good of augmentation.
LEAST_FOR_STATISTICS = 32
# On a few real images, AdamW memorises the true labels sooner than SGD does, and so agrees less with the victim.
SAMPLE_FIT = FitSettings(min_epochs=20, optimizer="sgd", learning_rate=0.02, weight_decay=5e-4)
PUBLIC_SAMPLE_FIT = PUBLIC_FIT | {"public_rate": 1e-2, "steps": 200, "batch_size": 64}


class Train(Attack):
    """Keep the client-side model, and train new server-side layers on some of the victim's training images.

    It sends no queries, so it is the floor that no server-side defence can lower.
    """

    sends_queries: ClassVar[bool] = False
    needs_samples: ClassVar[bool] = True
    paper_recipe: ClassVar[dict[str, Any]] = {"fit": {"epochs": 300}}
    public_defaults: ClassVar[dict[str, Any]] = PUBLIC_SAMPLE_FIT

    name: Literal["train"] = "train"
    fit: FitSettings = SAMPLE_FIT

    def run(self, bench: Workbench) -> Findings:
        bench.oracle.finish()
        fit_classifier(bench, bench.surrogate.server, sample_examples(bench, self.fit.cache), self.fit)
        settle_on_plain_samples(bench, bench.surrogate.server, self.fit)
        return Findings()


class Naive(Attack):
    """Train the whole network on the same images, from random or public weights: the outsider, who never joins."""

    sends_queries: ClassVar[bool] = False
    needs_samples: ClassVar[bool] = True
    paper_recipe: ClassVar[dict[str, Any]] = {"fit": {"epochs": 300}}
    public_defaults: ClassVar[dict[str, Any]] = PUBLIC_SAMPLE_FIT

    name: Literal["naive"] = "naive"
    fit: FitSettings = FitSettings(steps=1000, min_epochs=20, batch_size=64)

    def fitted_layers(self, bench: Workbench) -> nn.Module:
        return bench.surrogate.whole

    def run(self, bench: Workbench) -> None:
        samples = bench.samples
        assert samples is not None
        bench.oracle.finish()
        reset_weights(bench.surrogate.whole)
        bench.surrogate.whole.load_state_dict(bench.public, strict=False)

        def augmented(rows: Tensor) -> Batch:
            return bench.modality.augmented(samples.data[rows], bench.generator), samples.labels[rows]

        fit_classifier(bench, bench.surrogate.whole, Examples(len(samples), augmented), self.fit)
        settle_on_plain_samples(bench, bench.surrogate.whole, self.fit)


def settle_on_plain_samples(bench: Workbench, module: nn.Module, settings: FitSettings) -> None:
    """The short fit from public weights leaves the statistics of augmented images, which real ones do not have."""
    assert bench.samples is not None
    if settings.public_rate and (rows := min(STAND_INS, len(bench.samples))) >= LEAST_FOR_STATISTICS:
        if module is bench.surrogate.whole:
            inputs = sample_views(bench, slice(0, rows))[0]
        else:
            inputs = bench.encode_all(rows, lambda views: sample_views(bench, views)[0])
        estimate_statistics(bench, inputs, settings, module)


def sample_views(bench: Workbench, views: slice) -> tuple[Tensor, Tensor]:
    """Inputs and labels from an endless cycle through the samples, whose first pass alone is not augmented."""
    samples = bench.samples
    assert samples is not None
    numbers = torch.arange(views.start, views.stop, device=bench.compute.device)
    batch = samples[numbers % len(samples)]
    augmented = bench.modality.augmented(batch.data, bench.generator)
    return choose_rows(numbers < len(samples), bench.modality.prepare(batch.data), augmented), batch.labels


def sample_examples(bench: Workbench, cache: int) -> Examples:
    """The samples' activations and labels, each time from one of as many views as `cache` rows can hold."""
    samples = bench.samples
    assert samples is not None

    @torch.no_grad()
    def fresh(rows: Tensor) -> Batch:
        inputs = bench.modality.augmented(samples.data[rows], bench.generator)
        return bench.oracle.encode(inputs), samples.labels[rows]

    views = cache // len(samples) if bench.modality.augment else 1
    if not cache or (bench.modality.augment and views < MIN_VIEWS):
        return Examples(len(samples), fresh)
    activations = bench.encode_all(views * len(samples), lambda rows: sample_views(bench, rows)[0])

    def cached(rows: Tensor) -> Batch:
        view = torch.randint(views, rows.shape, generator=bench.generator).to(rows.device)
        return activations[view * len(samples) + rows], samples.labels[rows]

    return Examples(len(samples), cached)

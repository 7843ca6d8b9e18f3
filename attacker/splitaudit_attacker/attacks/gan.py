"""GAN-ME."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from splitaudit_attacker.attacks.base import Attack
from splitaudit_attacker.fitting.loop import Batch, Examples, fit_classifier
from splitaudit_attacker.synthesis.generators import ConditionalGenerator, build_generator
from splitaudit_attacker.synthesis.statistics import adapt_to_real_data
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.optim.schedules import rate_factor
from splitaudit_core.settings import Count, NonNegative, Positive

GENERATOR_MILESTONES = (0.1, 0.3, 0.5)
ROWS_PER_EPOCH = 2560
MIN_ROWS = 16


class GeneratorAttack(Attack):
    """There is no discriminator. The generator's loss is the victim's cross-entropy, less `diversity` times the ratio
    of image distance to noise distance in same-label pairs.
    """

    needs_continuous: ClassVar[bool] = True
    paper_recipe: ClassVar[dict[str, Any]] = {
        "generator_width": 1.0,
        "generator_learning_rate": 1e-4,
        "diversity": 50.0,
    }

    generator_width: Positive = 0.125
    generator_learning_rate: Positive = 3e-3
    diversity: NonNegative = 2.0
    min_steps: Count = 500

    def _train(self, bench: Workbench, generator: ConditionalGenerator, total: int) -> Iterator[int]:
        """Spend `total` queries, and yield the number of rows after each step."""
        oracle = bench.oracle
        optimiser = torch.optim.Adam(generator.parameters(), fused=True)
        batch = oracle.batch_size_for(self.min_steps, MIN_ROWS)
        for spent in bench.metrics.track("training the generator", total, batch):
            rows = min(batch, total - spent)
            pairs = -(-rows // 2)
            labels, noise = bench.random_labels(pairs).repeat(2), generator.noise(2 * pairs, bench.generator)
            inputs = generator(noise, labels)
            activations = oracle.encode(inputs[:rows])
            gradient = oracle.query(activations, labels[:rows]).gradient
            noise_gaps = (noise[:pairs] - noise[pairs:]).abs().mean(1)
            spread = ((inputs[:pairs] - inputs[pairs:]).abs().mean() / noise_gaps).mean()
            # The first term has the gradient of the victim's loss, though not its value.
            ((activations * gradient).sum() / rows - self.diversity * spread).backward()
            factor = rate_factor("steps", spent, total, GENERATOR_MILESTONES, decay=0.3)
            optimiser.param_groups[0]["lr"] = self.generator_learning_rate * factor
            optimiser.step()
            optimiser.zero_grad()
            yield rows


class Gan(GeneratorAttack):
    """Train a conditional generator to make images that the victim gives the asked label, then train on its output.

    The attacker holds no data. Each generated image costs one query.
    """

    name: Literal["gan"] = "gan"

    def least_queries(self, classes: int, rows: int) -> int:
        return max(2, rows)

    def run(self, bench: Workbench) -> None:
        generator = build_generator(bench, self.generator_width)
        for _ in self._train(bench, generator, bench.oracle.remaining):
            pass
        bench.oracle.finish()
        fit_classifier(bench, bench.surrogate.server, self._examples(bench, generator.eval()), self.fit)
        adapt_to_real_data(bench, self.fit)

    def _examples(self, bench: Workbench, generator: ConditionalGenerator) -> Examples:
        @torch.no_grad()
        def fresh(rows: Tensor) -> Batch:
            labels = bench.random_labels(len(rows))
            return bench.oracle.encode(generator.sample(labels, bench.generator)), labels

        if not self.fit.cache:
            return Examples(ROWS_PER_EPOCH, fresh)
        labels = bench.random_labels(self.fit.cache)
        activations = bench.encode_all(len(labels), lambda rows: generator.sample(labels[rows], bench.generator))
        return Examples.stored(activations, labels)

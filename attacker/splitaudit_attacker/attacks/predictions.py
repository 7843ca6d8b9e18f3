"""The baselines that ask for predictions, which split learning is meant to block. They need `server.predictions`."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from splitaudit_attacker.attacks.base import Attack, Findings, short_of_memory
from splitaudit_attacker.attacks.gan import GeneratorAttack
from splitaudit_attacker.attacks.train import sample_examples
from splitaudit_attacker.fitting.loop import Examples, fit, fit_classifier, prepare_server
from splitaudit_attacker.fitting.settings import FitSettings
from splitaudit_attacker.fitting.transcript import PROBE_FIT, PUBLIC_PROBE_FIT, STATISTICS_ROWS
from splitaudit_attacker.synthesis.generators import build_generator
from splitaudit_attacker.synthesis.inputs import InputSource
from splitaudit_attacker.synthesis.statistics import adapt_to_real_data
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.data.images.pixels import loaded
from splitaudit_core.data.stored import LabelledSet
from splitaudit_core.settings import Positive

PREDICTIONS_PER_GRADIENT = 5
MAX_STORED_BYTES = 2e9


class _Distillation(Attack):
    needs_predictions: ClassVar[bool] = True
    takes_data: ClassVar[bool] = True

    @abstractmethod
    def _target(self, log_probabilities: Tensor) -> Tensor: ...

    def run(self, bench: Workbench) -> None:
        oracle = bench.oracle
        own = bench.own_data()
        count = oracle.remaining if own is None else min(len(own), oracle.remaining)
        if own is None:
            count = min(count, max(1, int(MAX_STORED_BYTES) // math.prod(bench.modality.shape)))
        asked, answers = [], []
        for start in bench.metrics.track("asking for predictions", count, oracle.batch_size):
            rows = min(oracle.batch_size, count - start)
            asked.append(bench.synthetic(rows) if own is None else loaded(own[start:][:rows]))
            answers.append(oracle.predict(oracle.encode(bench.modality.prepare(asked[-1]))))
        oracle.finish()
        # From here on it is Train-ME with the victim's labels, which augmentation is taken to preserve.
        labelled = replace(bench, samples=LabelledSet(torch.cat(asked), self._target(torch.cat(answers))))
        fit_classifier(bench, bench.surrogate.server, sample_examples(labelled, self.fit.cache), self.fit)
        if own is None:
            adapt_to_real_data(bench, self.fit)


class Copycat(_Distillation):
    """Train on the victim's top class for each auxiliary image. An image costs one query."""

    name: Literal["copycat"] = "copycat"

    def _target(self, log_probabilities: Tensor) -> Tensor:
        return log_probabilities.argmax(1)


class Knockoff(_Distillation):
    """Train on the victim's whole softmax for each auxiliary image. An image costs one query."""

    name: Literal["knockoff"] = "knockoff"
    fit: FitSettings = FitSettings(label_smoothing=0.0, dropout=False)

    def _target(self, log_probabilities: Tensor) -> Tensor:
        return log_probabilities.exp()


class DataFree(GeneratorAttack):
    """Train GAN-ME's generator, and after each of its steps ask for predictions on five batches of its images.

    The attacker holds no data. The surrogate matches the victim's logits by mean absolute error.
    """

    needs_predictions: ClassVar[bool] = True

    name: Literal["dfme"] = "dfme"
    fit: FitSettings = FitSettings(dropout=False, min_epochs=2)

    def least_queries(self, classes: int, rows: int) -> int:
        return 2 * (1 + PREDICTIONS_PER_GRADIENT)

    def run(self, bench: Workbench) -> None:
        generator = build_generator(bench, self.generator_width)
        budget = bench.oracle.remaining // (1 + PREDICTIONS_PER_GRADIENT)
        answers = _Answers(bench, PREDICTIONS_PER_GRADIENT * budget)
        for rows in self._train(bench, generator, budget):
            for _ in range(PREDICTIONS_PER_GRADIENT):
                with torch.no_grad():
                    answers.ask(generator.sample(bench.random_labels(max(2, rows)), bench.generator)[:rows])
        bench.oracle.finish()
        examples = Examples(len(answers), lambda rows: (answers.activations(rows), answers.log_probabilities[rows]))
        fit(bench, bench.surrogate.server.train(), examples, partial(_logit_error, F.l1_loss), self.fit)
        adapt_to_real_data(bench, self.fit)


class Distil(Attack):
    """Spend the whole budget on predictions for the inputs that `probe` would ask about, and match their logits.

    `knockoff` asks once about each input that it holds, so with few of them it understates what predictions give away.
    """

    needs_predictions: ClassVar[bool] = True
    takes_data: ClassVar[bool] = True
    public_defaults: ClassVar[dict[str, Any]] = PUBLIC_PROBE_FIT

    name: Literal["distil"] = "distil"
    memory_gb: Positive = 4.0
    fit: FitSettings = PROBE_FIT

    def run(self, bench: Workbench) -> Findings:
        oracle, wanted = bench.oracle, bench.oracle.remaining
        shape, device = bench.surrogate.activation_shape(bench.modality.shape), bench.compute.device
        count = max(1, min(wanted, int(bench.compute.room(self.memory_gb)) // (4 * math.prod(shape))))
        source, activations = InputSource(bench, count, None), torch.empty(count, *shape, device=device)
        answers = torch.empty(count, bench.architecture.classes, device=device)
        for start in bench.metrics.track("asking for predictions", count, oracle.batch_size):
            rows = slice(start, min(count, start + oracle.batch_size))
            activations[rows] = source.activations(rows.stop - start)
            answers[rows] = oracle.predict(activations[rows])
        oracle.finish()
        prepare_server(bench, activations[:STATISTICS_ROWS], self.fit)
        examples = Examples(count, lambda numbers: (activations[numbers], answers[numbers]))
        fit(bench, bench.surrogate.server.eval(), examples, partial(_logit_error, F.mse_loss), self.fit)
        return Findings(warnings=(short_of_memory(count, wanted),) * (count < wanted))


def _logit_error(
    error: Callable[[Tensor, Tensor], Tensor], module: nn.Module, activations: Tensor, target: Tensor
) -> Tensor:
    gap = module(activations).float() - target
    return error(gap, gap.mean(1, keepdim=True).expand_as(gap))  # A softmax hides the logits' mean.


class _Answers:
    """Predictions, each with its activations, or with its input where activations would take too much memory."""

    def __init__(self, bench: Workbench, rows: int) -> None:
        self._oracle, self._rows = bench.oracle, 0
        input_shape = bench.modality.shape
        shape = bench.surrogate.activation_shape(input_shape)
        self._encoded = math.prod(shape) <= max(math.prod(input_shape), MAX_STORED_BYTES / 4 / rows)
        self._kept = torch.empty(rows, *(shape if self._encoded else input_shape), device=bench.compute.device)
        self.log_probabilities = torch.empty(rows, bench.architecture.classes, device=bench.compute.device)

    def __len__(self) -> int:
        return self._rows

    @torch.no_grad()
    def ask(self, inputs: Tensor) -> None:
        rows, activations = slice(self._rows, self._rows + len(inputs)), self._oracle.encode(inputs)
        self._rows = rows.stop
        self._kept[rows] = activations if self._encoded else inputs
        self.log_probabilities[rows] = self._oracle.predict(activations)

    @torch.no_grad()
    def activations(self, rows: Tensor) -> Tensor:
        return self._kept[rows] if self._encoded else self._oracle.encode(self._kept[rows])

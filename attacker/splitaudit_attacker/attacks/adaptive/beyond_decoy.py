"""Doing better than a copy of the decoy: fitting the real layers to what the attacker holds, and adding the two."""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from splitaudit_attacker.attacks.train import Naive, Train, sample_examples, settle_on_plain_samples
from splitaudit_attacker.fitting.loop import Batch, Examples, fit_classifier
from splitaudit_attacker.fitting.public_start import PublicStart
from splitaudit_attacker.fitting.scales import Scales
from splitaudit_attacker.fitting.settings import FitSettings
from splitaudit_attacker.synthesis.inputs import InputSource
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.data.stored import LabelledSet
from splitaudit_core.models.cutting.halves import Half
from splitaudit_core.runtime.files import snapshot

HELD_EVERY, MOST_HELD, FEWEST_SAMPLES = 5, 500, 10
TRIAL_LENGTH = 0.25  # Of the fit that only chooses the decoy's share.
SHARES, TEMPERATURES = torch.linspace(0, 1, 21), torch.logspace(-0.6, 0.6, 13)
UNLABELLED_ROWS = 5_000
HEAD_FIT = FitSettings(steps=300, learning_rate=5e-3, rescale=False)


def aimed_at_decoy(bench: Workbench) -> Workbench:
    """An attack that runs on this fits the surrogate's decoy in place of its server half."""
    surrogate = replace(bench.surrogate, server=cast(Half, bench.surrogate.decoy))
    return replace(bench, surrogate=surrogate, public={}, random_start={}, scales=Scales())


def improve_on_decoy(bench: Workbench, given: FitSettings) -> dict[str, float | str]:
    """Once the decoy is copied. `given` says how long to fit."""
    decoy, public = bench.surrogate.decoy, bool(PublicStart.of(bench, bench.surrogate.server).body)
    assert decoy is not None
    settings = Train().fit_for(bench) if public else Naive().fit.model_copy(update={"steps": given.steps})
    if given.max_effort is None:  # The number of steps was given.
        settings = settings.model_copy(update={"steps": given.steps, "min_epochs": 0})
    share, refit = 1.0, False
    if bench.samples is not None and len(bench.samples) >= FEWEST_SAMPLES:
        share, refit = _best_mix(bench, bench.samples, decoy, settings)
        samples = sample_examples(bench, settings.cache)
        if refit:
            _refit(bench, decoy, samples)
        _fit(bench, decoy, samples, settings)
    elif public:  # Public layers can outdo the head that labels their data. Random ones only imitate it.
        share = 0.5
        _fit(bench, decoy, None, settings)
    decoy.share.fill_(share)
    return {"decoy_share": round(share, 2), "decoy_refitted": "yes" if refit else "no"}


def _refit(bench: Workbench, decoy: nn.Module, samples: Examples) -> None:
    """Even with no answer to go on, a linear head errs otherwise than deep layers do, and so adds to them."""
    fit_classifier(aimed_at_decoy(bench), decoy, samples, HEAD_FIT)


@torch.no_grad()
def _logits(layers: nn.Module, activations: Tensor, rows: int) -> Tensor:
    return torch.cat([layers.eval()(part.clone()).float() for part in activations.split(rows)])


def _fit(bench: Workbench, decoy: nn.Module, labelled: Examples | None, settings: FitSettings) -> None:
    """To the samples' labels, and to the decoy's predictions for other inputs, in equal numbers if it has both."""
    server = bench.surrogate.server
    if labelled and bench.auxiliary is None:
        fit_classifier(bench, server, labelled, settings)
    else:
        rows = min(UNLABELLED_ROWS, settings.steps * settings.batch_size)
        source = InputSource(replace(bench, samples=None), rows, None)
        others = bench.encode_all(rows, lambda part: source.inputs(part.stop - part.start))
        targets = _logits(decoy, others, bench.modality.rows_at_once).softmax(1)

        def batch(numbers: Tensor) -> Batch:
            chosen = torch.randint(rows, numbers.shape, generator=bench.generator).to(numbers.device)
            if not labelled:
                return others[chosen], targets[chosen]
            activations, labels = labelled.batch(numbers)
            known = torch.eye(targets.shape[1], device=labels.device)[labels]
            return torch.cat([activations, others[chosen]]), torch.cat([known, targets[chosen]])

        fit_classifier(bench, server, Examples(labelled.rows if labelled else rows, batch), settings)
    if labelled:
        settle_on_plain_samples(bench, server, settings)


def _best_mix(bench: Workbench, samples: LabelledSet, decoy: nn.Module, settings: FitSettings) -> tuple[float, bool]:
    """The decoy's share of the logits, and whether to refit it first, from a short fit that leaves some samples out."""
    whole, count = bench.surrogate.whole, min(MOST_HELD, len(samples) // HELD_EVERY)
    start, held, rows = snapshot(whole.state_dict()), samples[:count], bench.modality.rows_at_once
    trial = replace(bench, samples=samples[count:], scales=Scales())
    short = {key: max(1, round(TRIAL_LENGTH * getattr(settings, key))) for key in ("steps", "min_epochs")}
    activations = bench.encode_all(count, lambda part: bench.modality.prepare(held.data[part]))
    _fit(trial, decoy, examples := sample_examples(trial, settings.cache), settings.model_copy(update=short))
    own, copied = (_logits(each, activations, rows) for each in (bench.surrogate.server, decoy))
    _refit(trial, decoy, examples)
    heads = copied, _logits(decoy, activations, rows)
    whole.load_state_dict(start)

    def log_likelihood(logits: Tensor) -> Tensor:
        losses = [bench.architecture.task.losses(logits / each, held.labels).sum() for each in TEMPERATURES.tolist()]
        return torch.stack(losses).neg().logsumexp(0).cpu()

    scores = torch.tensor([[log_likelihood(own.lerp(head, each)) for each in SHARES.tolist()] for head in heads])
    best = int(scores.logsumexp(1).argmax())
    # A mean by likelihood, since the best share for a few rows may be far off.
    return float(scores[best].softmax(0) @ SHARES), bool(best)

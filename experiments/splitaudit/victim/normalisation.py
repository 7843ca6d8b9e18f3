"""Finding which of the usual normalisations a trained model expects, from its accuracy on training data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from splitaudit.config.schema import DataSettings
from splitaudit_core.data.modality import Modality, Statistics
from splitaudit_core.data.stored import LabelledSet
from splitaudit_core.runtime.dropout import without_dropout
from splitaudit_core.runtime.seeds import generator_for

FEWEST_ROWS, MOST_ROWS, MOST_VALUES = 128, 2048, 2**21
FEWEST_OF_A_CLASS = 32
BATCH_VALUES = 2**19
# The first choice stays, unless another mends this share of its errors, and by this many standard errors.
LEAST_MENDED, SIGNIFICANCE = 0.25, 2.5
LEAST_KAPPA = 0.2  # The share of the way from chance to no errors at which a model counts as trained.


@dataclass(frozen=True)
class Fit:
    name: str
    statistics: Statistics
    accuracy: float  # On training data.
    learned: bool  # That is clearly above chance.


def choices(data: DataSettings, usual: Mapping[str, Statistics], modality: Modality) -> dict[str, Statistics]:
    """By name, with the training set's own first. A key that the user gave holds in all of them."""
    found = dict[Statistics, str]()
    for name, (mean, std) in usual.items():
        found.setdefault((data.mean or mean, data.std or std), name)
    modality.normalised_by(next(iter(found)))  # It refuses values that do not fit.
    return {name: statistics for statistics, name in found.items()}


def best_fit(model: nn.Module, train: LabelledSet, modality: Modality, candidates: Mapping[str, Statistics]) -> Fit:
    count = min(MOST_ROWS, max(FEWEST_ROWS, MOST_VALUES // math.prod(train.data.shape[1:])))
    rows = train[_even_sample(train.labels)[:count]]
    formats = {name: modality.normalised_by(statistics) for name, statistics in candidates.items()}
    first, *others = sorted(candidates, key=lambda name: name != modality.trained_default)
    predictions = {first: _predict(model, rows, formats[first])}
    errors = rows[wrong := predictions[first] != rows.labels]
    needed = max(LEAST_MENDED * len(errors), SIGNIFICANCE**2)
    for name in others if len(errors) >= needed else ():
        # The errors first, as most choices mend too few of them to be worth the other rows.
        labels = rows.labels.clone()
        labels[wrong] = _predict(model, errors, formats[name])
        if (mended := int((labels == rows.labels)[wrong].sum())) >= needed:
            labels[~wrong] = _predict(model, rows[~wrong], formats[name])
            spoiled = int((labels != rows.labels)[~wrong].sum())
            if mended - spoiled >= max(needed, SIGNIFICANCE * math.sqrt(mended + spoiled)):
                predictions[name] = labels
    accuracies = {name: float((labels == rows.labels).double().mean()) for name, labels in predictions.items()}
    best = max(accuracies, key=accuracies.__getitem__)
    chance = float((predictions[best][:, None] == rows.labels).double().mean())
    margin = max(LEAST_KAPPA * (1 - chance), SIGNIFICANCE * math.sqrt(chance * (1 - chance) / len(rows)))
    return Fit(best, candidates[best], accuracies[best], learned=accuracies[best] - chance > margin)


def _even_sample(labels: Tensor) -> Tensor:
    """Shuffled row numbers. Common classes are thinned, or a choice that always names one of them would win."""
    order = torch.randperm(len(labels), generator=generator_for("normalisation"))
    _, classes, counts = labels[order].unique(return_inverse=True, return_counts=True)
    most = max(FEWEST_OF_A_CLASS, int(counts.median()))
    kept = torch.rand(len(order), generator=generator_for("thinning")) < (most / counts)[classes]
    return order[kept]


@torch.no_grad()
def _predict(model: nn.Module, rows: LabelledSet, modality: Modality) -> Tensor:
    size = max(2, BATCH_VALUES // math.prod(modality.shape))
    with without_dropout():
        batches = (rows.data[start : start + size] for start in range(0, len(rows), size))
        return torch.cat([rows.labels[:0], *(model(modality.prepare(each)).argmax(1) for each in batches)])

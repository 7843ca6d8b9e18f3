"""Finding which of the usual normalisations a trained model expects, from its accuracy on training images."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from splitaudit.config.schema import DataSettings
from splitaudit_core.data.images.pixels import ImageSet, normalise
from splitaudit_core.errors import InputError
from splitaudit_core.runtime.dropout import without_dropout
from splitaudit_core.runtime.seeds import generator_for
from splitaudit_core.settings import ImageFormat

Statistics = tuple[tuple[float, ...], tuple[float, ...]]  # Means and standard deviations of pixels in [0, 1].

OWN = "the training set's own statistics"
USUAL: dict[str, Statistics] = {
    "pixels from 0 to 1": ((0.0,), (1.0,)),
    "pixels from -1 to 1": ((0.5,), (0.5,)),
    "ImageNet's statistics": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "CIFAR-10's statistics": ((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)),
    "CIFAR-10's commonly quoted statistics": ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)),
    "CIFAR-100's statistics": ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    "CLIP's statistics": ((0.4815, 0.4578, 0.4082), (0.2686, 0.2613, 0.2758)),
    "MNIST's statistics": ((0.1307,), (0.3081,)),
    "pixels from 0 to 255": ((0.0,), (1 / 255,)),
}
FEWEST_IMAGES, MOST_IMAGES, MOST_VALUES = 128, 2048, 2**21
BATCH_VALUES = 2**19
# The first choice stays, unless another mends this share of its errors, and by this many standard errors.
LEAST_MENDED, SIGNIFICANCE = 0.25, 2.5
LEAST_KAPPA = 0.2  # The share of the way from chance to no errors at which a model counts as trained.


@dataclass(frozen=True)
class Fit:
    name: str
    statistics: Statistics
    accuracy: float  # On training images.
    learned: bool  # That is clearly above chance.


def choices(data: DataSettings, own: Statistics) -> dict[str, Statistics]:
    """By name, with the default first. A key that the user gave holds in all of them."""
    channels, found = len(own[0]), dict[Statistics, str]()
    for name, (mean, std) in {OWN: own, **USUAL}.items():
        statistics = data.mean or mean, data.std or std
        if name == OWN or len(mean) in (1, channels):
            found.setdefault(statistics, name)
    for key, given in (("mean", data.mean), ("std", data.std)):
        if given and len(given) not in (1, channels):
            raise InputError(f"data.{key} has {len(given)} values, but the images have {channels} channels")
    return {name: statistics for statistics, name in found.items()}


def best_fit(model: nn.Module, train: ImageSet, candidates: Mapping[str, Statistics]) -> Fit:
    count = min(MOST_IMAGES, max(FEWEST_IMAGES, MOST_VALUES // math.prod(train.pixels.shape[1:])))
    images = train[torch.randperm(len(train), generator=generator_for("normalisation"))[:count]]
    first, *others = candidates
    predictions = {first: _predict(model, images, candidates[first])}
    errors = images[wrong := predictions[first] != images.labels]
    needed = max(LEAST_MENDED * len(errors), SIGNIFICANCE**2)
    for name in others if len(errors) >= needed else ():
        # The errors first, as most choices mend too few of them to be worth the other images.
        labels = images.labels.clone()
        labels[wrong] = _predict(model, errors, candidates[name])
        if (mended := int((labels == images.labels)[wrong].sum())) >= needed:
            labels[~wrong] = _predict(model, images[~wrong], candidates[name])
            spoiled = int((labels != images.labels)[~wrong].sum())
            if mended - spoiled >= max(needed, SIGNIFICANCE * math.sqrt(mended + spoiled)):
                predictions[name] = labels
    accuracies = {name: float((labels == images.labels).double().mean()) for name, labels in predictions.items()}
    best = max(accuracies, key=accuracies.__getitem__)
    chance = float((predictions[best][:, None] == images.labels).double().mean())
    margin = max(LEAST_KAPPA * (1 - chance), SIGNIFICANCE * math.sqrt(chance * (1 - chance) / len(images)))
    return Fit(best, candidates[best], accuracies[best], learned=accuracies[best] - chance > margin)


@torch.no_grad()
def _predict(model: nn.Module, images: ImageSet, statistics: Statistics) -> Tensor:
    _, channels, height, width = images.pixels.shape
    mean, std = (values * (channels // len(values)) for values in statistics)
    image_format = ImageFormat(shape=(channels, height, width), mean=mean, std=std, augment=())
    rows = max(2, BATCH_VALUES // (channels * height * width))
    with without_dropout():
        batches = (images.pixels[start : start + rows] for start in range(0, len(images), rows))
        return torch.cat([images.labels[:0], *(model(normalise(each, image_format)).argmax(1) for each in batches)])

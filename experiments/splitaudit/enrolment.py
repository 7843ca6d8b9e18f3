"""What one attack is given: its seats, its first epoch and its images."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from splitaudit.config import Config
from splitaudit.runs import AttackPlan
from splitaudit_attacker.attacks import Attack
from splitaudit_core.data.images import ImageSet, conform
from splitaudit_core.data.sources import Dataset, load_images
from splitaudit_core.errors import InputError
from splitaudit_core.parties import AttackEnrolment
from splitaudit_core.seeds import generator_for

DEFAULT_SAMPLES = 1000
EARLIEST_START = 0.6  # From scratch, the paper's attacks wait for epoch 120 of 200 or later.


@dataclass(frozen=True)
class Attacker:
    attack: Attack
    enrolment: AttackEnrolment
    samples: ImageSet | None
    auxiliary: Tensor | None

    @property
    def plan(self) -> AttackPlan:
        held = []
        if self.samples is not None:
            held.append(f"{len(self.samples):,} training images")
        if self.auxiliary is not None:
            held.append(f"images from {Path(self.attack.data or '').name}")
        return AttackPlan(id=self.attack.id, holds=", ".join(held) or "no data", start_epoch=self.enrolment.start_epoch)

    @property
    def warnings(self) -> list[str]:
        attack = self.attack
        given = {"data": (attack.data, self.auxiliary), "samples": (attack.samples, self.samples)}
        return [
            f"{attack.id} does not use attack.{key}, so an attacker who holds those images may do better"
            for key, (setting, images) in given.items()
            if setting is not None and images is None
        ]


def enrol(attack: Attack, config: Config, dataset: Dataset, classes: int, steps_per_epoch: int) -> Attacker:
    queries, start_epoch, rows = attack.queries if attack.sends_queries else 0, None, 1
    reachable = queries
    if attack.sends_queries and config.training.mode != "frozen":
        rows = config.training.batch_size
        per_epoch = steps_per_epoch * rows * attack.attackers
        start_epoch = _start_epoch(attack, config, per_epoch)
        reachable = min(queries, (config.training.epochs - start_epoch) * per_epoch)
    if attack.sends_queries and reachable < (least := attack.least_queries(classes, rows)):
        remedy = "raise its queries" if queries < least else "lower its start_epoch, or raise training.epochs"
        raise InputError(f"attack.{attack.id} needs at least {least} queries and would get {reachable}: {remedy}")
    seats = tuple(f"attacker-{attack.id}/{index}" for index in range(attack.attackers))
    enrolment = AttackEnrolment(id=attack.id, seats=seats, queries=queries, start_epoch=start_epoch)
    return Attacker(attack, enrolment, _samples(attack, config, dataset), _auxiliary(attack, config, dataset))


def _start_epoch(attack: Attack, config: Config, queries_per_epoch: int) -> int:
    """By default, as late as lets it spend its budget, since the latest answers are the most useful."""
    if attack.start_epoch is not None:
        return attack.start_epoch
    epochs = config.training.epochs
    earliest = int(EARLIEST_START * epochs) if config.training.mode == "scratch" else 0
    return max(earliest, epochs - -(-attack.queries // queries_per_epoch))


def _samples(attack: Attack, config: Config, dataset: Dataset) -> ImageSet | None:
    available = len(dataset.train)
    count = attack.samples or (min(DEFAULT_SAMPLES, -(-available // 10)) if attack.needs_samples else None)
    if count is None or not (attack.needs_samples or attack.takes_images):
        return None
    if count > available:
        raise InputError(f"attack.{attack.id}.samples is {count}, but the training set has {available} images")
    # One order for all attacks, so that those with the same count hold the same images.
    return dataset.train[torch.randperm(available, generator=generator_for(config.seed, "samples"))[:count]]


def _auxiliary(attack: Attack, config: Config, dataset: Dataset) -> Tensor | None:
    if attack.data is None or not attack.takes_images:
        return None
    pixels = load_images(attack.data)
    # An image takes at least one query, so any more would never be used.
    rows = torch.randperm(len(pixels), generator=generator_for(config.seed, "auxiliary"))[: attack.queries]
    return conform(pixels[rows], dataset.shape)

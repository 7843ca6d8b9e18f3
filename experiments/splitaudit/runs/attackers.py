"""What one attack is given: its clients, its first epoch and its data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from splitaudit.config.inputs import Inputs
from splitaudit.config.schema import Config
from splitaudit.evaluation.caveats import Caveat
from splitaudit.runs.folder import AttackPlan
from splitaudit_attacker.attacks import Attack
from splitaudit_core.data.modality import Modality
from splitaudit_core.data.reading.dataset import Dataset
from splitaudit_core.data.shards import draw
from splitaudit_core.data.stored import LabelledSet, Stored, require_room
from splitaudit_core.defences.base import answered_epochs
from splitaudit_core.errors import InputError
from splitaudit_core.parties import AttackEnrolment
from splitaudit_core.runtime.seeds import generator_for

DEFAULT_SAMPLES = 1000
EARLIEST_START = 0.6  # From scratch, the paper's attacks wait for epoch 120 of 200 or later.


@dataclass(frozen=True)
class Attacker:
    attack: Attack
    enrolment: AttackEnrolment
    reachable_queries: int  # A live run may end before the attack has spent
    useful_queries: int  # all that it can use,
    idle_steps: int  # or go on after its budget has run out.
    too_late: bool  # It starts after the last epoch that has answers.
    samples: LabelledSet | None
    auxiliary: Stored | None
    noun: str

    @property
    def plan(self) -> AttackPlan:
        held = []
        if self.samples is not None:
            classes = "" if self.attack.shard.kind == "iid" else f" of {len(self.samples.labels.unique())} classes"
            held.append(f"{len(self.samples):,} training {self.noun}{classes}")
        if self.auxiliary is not None:
            held.append(f"{self.noun} from {Path(self.attack.data or '').name}")
        return AttackPlan(
            id=self.attack.id,
            holds=", ".join(held) or "no data",
            start_epoch=self.enrolment.start_epoch,
            caveats=[Caveat(text=text) for text in self._shortfalls()],
        )

    def _shortfalls(self) -> Iterator[str]:
        attack = self.attack
        for key, setting, images in (("data", attack.data, self.auxiliary), ("samples", attack.samples, self.samples)):
            if setting is not None and images is None:
                yield f"{attack.id} does not use attack.{key}, so an attacker who holds those {self.noun} may do better"
        if self.reachable_queries < self.useful_queries:
            yield (
                f"{attack.id} has turns for only {self.reachable_queries:,} of its {attack.queries:,} queries, "
                "so it may do better in a longer run"
            )
        if self.too_late:
            yield f"{attack.id} starts after the decoy's last epoch, so it may do better with an earlier start_epoch"
        elif self.idle_steps:
            yield (
                f"{attack.id} spends its queries {self.idle_steps} steps before training ends, "
                "so it may do better with a later start_epoch or more queries"
            )


def enrol(attack: Attack, config: Config, inputs: Inputs, classes: int, steps_per_epoch: int) -> Attacker:
    modality = inputs.dataset(config).modality
    if need := attack.unmet_need(modality):
        raise InputError(f"attack.{attack.id} needs {need}, and data.source holds {modality.noun}")
    live = attack.sends_queries and not attack.needs_predictions and config.training.mode != "frozen"
    rows = config.training.batch_size if live else 1
    queries, least = (attack.queries, attack.least_queries(classes, rows)) if attack.sends_queries else (0, 0)
    start_epoch, reachable, useful, idle = None, queries, queries, 0
    if live:
        per_epoch = steps_per_epoch * rows * attack.attackers
        useful = attack.useful_live_queries(rows * attack.attackers)
        start_epoch = _start_epoch(attack, config, per_epoch, useful, least)
        epochs = max(last_answered(config), start_epoch + 1) - start_epoch
        reachable = min(queries, epochs * per_epoch)
        busy = math.ceil(reachable / (rows * attack.attackers))
        idle = epochs * steps_per_epoch - busy
        # An attack starts with an epoch, so part of the last is often left over.
        idle = idle if attack.takes_every_turn and idle >= min(busy, steps_per_epoch) else 0
    if reachable < least:
        remedy = "raise its queries" if queries < least else "lower its start_epoch, or raise training.epochs"
        raise InputError(f"attack.{attack.id} needs at least {least} queries and would get {reachable}: {remedy}")
    clients = tuple(f"attacker-{attack.id}/{index}" for index in range(attack.attackers))
    enrolment = AttackEnrolment(id=attack.id, clients=clients, queries=queries, start_epoch=start_epoch)
    samples = _samples(attack, config, inputs.dataset(config))
    auxiliary = inputs.auxiliary(config, attack.data) if attack.data and attack.takes_data else None
    if isinstance(auxiliary, Tensor):  # They will be held at the victim's size.
        require_room((min(len(auxiliary), attack.queries), *modality.shape), auxiliary.element_size())
    late = start_epoch is not None and start_epoch >= last_answered(config)
    return Attacker(attack, enrolment, reachable, useful, idle, late, samples, auxiliary, modality.noun)


def _start_epoch(
    attack: Attack, config: Config, queries_per_epoch: int, useful_queries: int, least_queries: int
) -> int:
    """By default, as late as lets it spend its budget, since the latest answers are the most useful."""
    if attack.start_epoch is not None:
        return attack.start_epoch
    epochs = last_answered(config)
    whole_budget, least = (epochs - math.ceil(count / queries_per_epoch) for count in (useful_queries, least_queries))
    return max(0, min(least, max(earliest_start(config), whole_budget)))


def earliest_start(config: Config) -> int:
    return int(EARLIEST_START * last_answered(config)) if config.training.mode == "scratch" else 0


def last_answered(config: Config) -> int:
    """The epochs that an attack on a learning server can gain from. It has one, even if no answer ever comes."""
    return max(1, answered_epochs(config.defence, config.training.epochs))


def _samples(attack: Attack, config: Config, dataset: Dataset) -> LabelledSet | None:
    available = len(dataset.train)
    count = attack.samples or ("usual" if attack.needs_samples else None)
    count = min(DEFAULT_SAMPLES, -(-available // 10)) if count == "usual" else count
    if count is None or not (attack.needs_samples or attack.takes_samples or attack.takes_data):
        return None
    if count > available:
        raise InputError(
            f"attack.{attack.id}.samples is {count}, but the training set has {available} {dataset.modality.noun}"
        )
    # One order for all attacks, so that those with the same count hold the same images.
    generator, key = generator_for(config.seed, "samples"), f"attack.{attack.id}.shard"
    return dataset.train[draw(dataset.train.labels, count, attack.shard, generator, key)]


def auxiliary_share(data: Stored, most: int, seed: int, modality: Modality) -> Stored:
    return modality.conformed(data[torch.randperm(len(data), generator=generator_for(seed, "auxiliary"))[:most]])

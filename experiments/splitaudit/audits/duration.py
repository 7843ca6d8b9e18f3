"""About how long an audit will take, from a few timed passes through each half of its models."""

import copy
import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from splitaudit.config.assessment import with_training_inversions
from splitaudit.config.derived import cost_trials
from splitaudit.config.inputs import Inputs
from splitaudit.config.schema import Config
from splitaudit.sweeps.planning import Group
from splitaudit.victim.cuts import ModelCuts
from splitaudit_attacker.attacks import Attack
from splitaudit_attacker.attacks.probe.attack import Probe
from splitaudit_attacker.attacks.train import Naive
from splitaudit_core.inversions import DecoderInversion
from splitaudit_core.runtime.compute import Compute, start_compute

TIMED_VALUES, MOST_TIMED_ROWS = 64 * 3 * 32 * 32, 64  # In one batch.
START_SECONDS = 1.5  # For each process.
SECOND_ORDER = 4  # A step that matches gradients, in ordinary steps.


@dataclass(frozen=True)
class _Pace:
    """Seconds for one image's forward and backward pass. A forward pass alone takes a third of that."""

    client: float
    server: float
    decoder: float
    server_parameters: int


def announce_duration(groups: Sequence[Group], model_cuts: ModelCuts, inputs: Inputs) -> None:
    minutes = math.ceil(_estimate_seconds(groups, model_cuts, inputs) / 60)
    length = f"{minutes / 60:.1f} hours" if minutes > 90 else f"{minutes} minute{'s' * (minutes > 1)}"
    attacks = sum(len(group.attacks) for group in groups)
    print(f"This audit runs {attacks} attacks, and takes about {length} on this machine.", file=sys.stderr)


def _estimate_seconds(groups: Sequence[Group], model_cuts: ModelCuts, inputs: Inputs) -> float:
    """For groups that share one model and one data set, with nothing done yet."""
    total, trainings = 0.0, {}
    with start_compute(groups[0].config.compute) as compute:
        paces = {group.config.model.server_layers: group.config for group in groups}
        timed = {cut: _time_halves(model_cuts, config, compute) for cut, config in paces.items()}
    for group in groups:
        config, pace = group.config, timed[group.config.model.server_layers]
        dataset, whole = inputs.dataset(config), pace.client + pace.server
        alone = [group.victim_config] if group.victim_config else [] if config.plan.pretrained else [config]
        for each in (*alone, *cost_trials(config).values()):
            trainings[each.model_dump_json()] = each.plan.honest_epochs * len(dataset.train) * whole
        total += 2 * START_SECONDS + len(dataset.test) * (whole + pace.server * len(group.attacks)) / 3
        for attack in group.attacks.values():
            total += START_SECONDS + _attack_seconds(attack, pace, dataset.classes)
            if config.training.mode != "frozen" and attack.sends_queries:
                total += (
                    min(attack.queries * config.training.clients, config.plan.honest_epochs * len(dataset.train))
                    * whole
                )
        for inversion in with_training_inversions(config).inversion:
            if isinstance(inversion, DecoderInversion):
                total += inversion.steps * inversion.batch_size * (pace.decoder + pace.client / 9)
            else:
                total += inversion.steps * inversion.images * pace.client
    return total + sum(trainings.values())


def _attack_seconds(attack: Attack, pace: _Pace, classes: int) -> float:
    if not attack.fits:
        return 0
    queries = attack.queries * attack.sends_queries
    images = max(1, attack.samples if isinstance(attack.samples, int) and not queries else queries // min(classes, 20))
    rows = attack.fit.length(images, parameters=pace.server_parameters) * attack.fit.batch_size
    if isinstance(attack, Naive):
        return rows * (pace.client + pace.server)
    encoded = queries if attack.name == "craft" else max(images, 2_000 if isinstance(attack, Probe) else 4_000)
    order = 1 if attack.name in ("craft", "train") else SECOND_ORDER
    return (queries + order * rows) * pace.server + encoded * pace.client


def _time_halves(model_cuts: ModelCuts, config: Config, compute: Compute) -> _Pace:
    model, shape = model_cuts.halves(config.model.server_layers), model_cuts.modality.shape
    images = torch.zeros(max(2, min(MOST_TIMED_ROWS, TIMED_VALUES // math.prod(shape))), *shape)
    activations = torch.zeros(len(images), *model.activation_shape(shape))
    levels = [each.level for each in config.inversion if isinstance(each, DecoderInversion)]

    def seconds(module: Callable[[Tensor], Tensor], batch: Tensor) -> float:
        times = []
        for _ in range(3):
            started = time.perf_counter()
            with compute.fast():
                outputs = module(batch.to(compute.device, copy=True).requires_grad_().clone())
            outputs.float().sum().backward()
            outputs.flatten()[0].item()  # Waits for a GPU.
            times.append(time.perf_counter() - started)
        return min(times) / len(batch)

    client, server = (compute.place(copy.deepcopy(half)) for half in (model.client, model.server))
    decoder = compute.place(model_cuts.modality.decoder(max(levels, default="L0"), tuple(activations.shape[1:])))
    parameters = sum(parameter.numel() for parameter in server.parameters())
    return _Pace(seconds(client, images), seconds(server, activations), seconds(decoder, activations), parameters)

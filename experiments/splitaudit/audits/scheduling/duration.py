"""How much arithmetic an audit's runs take."""

import math
from functools import cache

import torch
from torch.utils.flop_counter import FlopCounterMode

from splitaudit.config.assessment import with_training_inversions
from splitaudit.config.derived import cost_trials, victim_config
from splitaudit.config.inputs import Inputs
from splitaudit.config.schema import Config
from splitaudit.runs.pace import CALL_SECONDS, Load
from splitaudit.victim.cuts import Cut, ModelCuts
from splitaudit_attacker.attacks import Attack
from splitaudit_attacker.attacks.probe.attack import Probe
from splitaudit_attacker.attacks.train import Naive
from splitaudit_core.inversions import DecoderInversion, Inversion
from splitaudit_core.settings import Level

FORWARD, SECOND_ORDER = 1 / 3, 3  # A forward pass alone, and a step that matches gradients, in ordinary steps.
RUN_SECONDS, PARTY_SECONDS = 1.0, 0.4
STEP_SECONDS = 3e-3  # Python's part in a step of a fit.
UPDATE = {"soap": 1500, "adamw": 100, "sgd": 100}  # For each parameter, in multiply-adds.


class Loads:
    """For configs that share one model and one data set."""

    def __init__(self, model_cuts: ModelCuts, inputs: Inputs) -> None:
        self._model_cuts, self._inputs, self._decoder_macs = model_cuts, inputs, cache(self._count_decoder)

    def of(self, config: Config) -> Load:
        """Its attacks and inversions, and their scoring."""
        cut, dataset = self._cut(config), self._inputs.dataset(config)
        load = sum((self._inversion(each, cut) for each in with_training_inversions(config).inversion), Load())
        for attack in config.attack:
            scored = cut.server_macs + cut.client_macs * isinstance(attack, Naive)
            load += _attack(attack, cut, dataset.classes) + Load(FORWARD * len(dataset.test) * scored, PARTY_SECONDS)
            if config.training.mode != "frozen" and attack.sends_queries:
                load += self._training(config, attack.queries * config.training.clients)
        return load

    def around(self, config: Config) -> Load:
        """Starting its run and scoring the victim."""
        cut = self._cut(config)
        return Load(FORWARD * len(self._inputs.dataset(config).test) * (cut.client_macs + cut.server_macs), RUN_SECONDS)

    def trainings(self, config: Config, train_at: int | None) -> dict[str, Load]:
        """Those that it needs, under names that are the same where runs share one."""
        own = victim_config(config, train_at) or (None if config.plan.pretrained else config)
        return {
            each.model_dump_json(): self._training(each) + self.around(each)
            for each in filter(None, (own, *cost_trials(config).values()))
        }

    def _cut(self, config: Config) -> Cut:
        return self._model_cuts.measure(config.model.server_layers)

    def _training(self, config: Config, most_rows: float = math.inf) -> Load:
        cut, training = self._cut(config), config.training
        rows = min(most_rows, config.plan.honest_epochs * len(self._inputs.dataset(config).train))
        parties = config.compute.client_processes(training.clients) * PARTY_SECONDS
        return Load(rows * (cut.client_macs + cut.server_macs), parties + rows / training.batch_size * CALL_SECONDS)

    def _inversion(self, inversion: Inversion, cut: Cut) -> Load:
        steps: int = inversion.steps  # type: ignore[attr-defined]
        if not isinstance(inversion, DecoderInversion):
            return Load(steps * inversion.images * cut.client_macs, PARTY_SECONDS + steps * STEP_SECONDS)
        each_row = self._decoder_macs(inversion.level, cut.activation) + FORWARD * cut.client_macs / 3
        return Load(steps * inversion.batch_size * each_row, 3 * PARTY_SECONDS + 8 * steps * STEP_SECONDS)

    @torch.no_grad()
    def _count_decoder(self, level: Level, activation: tuple[int, ...]) -> int:
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            self._model_cuts.modality.decoder(level, activation).eval()(torch.zeros(1, *activation))
        return counter.get_total_flops() // 2


def _attack(attack: Attack, cut: Cut, classes: int) -> Load:
    if not attack.fits:
        return Load()
    queries, fit, whole = attack.queries * attack.sends_queries, attack.fit, isinstance(attack, Naive)
    inputs = max(1, attack.samples if isinstance(attack.samples, int) and not queries else queries // min(classes, 10))
    parameters = cut.server_parameters + cut.client_parameters * whole
    steps = fit.length(inputs, parameters=parameters)
    order = 1 if whole or attack.name in ("craft", "train") else SECOND_ORDER
    fitting = steps * (order * fit.batch_for(inputs) * (cut.server_macs + cut.client_macs * whole))
    if isinstance(attack, Probe):
        encoded = FORWARD * inputs + (0 if attack.samples or attack.data else 2_000)
    else:
        encoded = 0 if whole else queries if attack.name == "craft" else FORWARD * max(inputs, fit.cache)
    macs = fitting + steps * parameters * UPDATE[fit.optimizer] + encoded * cut.client_macs + queries * cut.server_macs
    return Load(macs, order * steps * STEP_SECONDS + queries / 128 * CALL_SECONDS)

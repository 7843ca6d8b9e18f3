"""How much arithmetic an audit's runs take."""

import math
from functools import cache

import torch
from torch.utils.flop_counter import FlopCounterMode

from splitaudit.config.assessment import with_training_inversions
from splitaudit.config.derived import cost_trials, victim_config
from splitaudit.config.inputs import Inputs
from splitaudit.config.schema import Config
from splitaudit.runs.attackers import DEFAULT_SAMPLES
from splitaudit.runs.pace import CALL_SECONDS, Load, training_load
from splitaudit.victim.cuts import Cut, ModelCuts
from splitaudit_attacker.attacks import Attack
from splitaudit_attacker.attacks.adaptive.attack import Adaptive
from splitaudit_attacker.attacks.adaptive.beyond_decoy import TRIAL_LENGTH
from splitaudit_attacker.attacks.craft import Craft
from splitaudit_attacker.attacks.gm import GradientMatching
from splitaudit_attacker.attacks.probe.attack import Probe
from splitaudit_attacker.attacks.train import MIN_VIEWS, Naive
from splitaudit_attacker.fitting.settings import FitSettings
from splitaudit_attacker.synthesis.inputs import synthesis_steps_for
from splitaudit_core.inversions import AnyInversion, DecoderInversion
from splitaudit_core.settings import Level
from splitaudit_server.inversion.decoder import MAX_HELD, USES_OF_A_VIEW
from splitaudit_server.inversion.refinement import PRIORS, TRIAL_ROWS

FORWARD, SECOND_ORDER = 1 / 3, 2.5  # A forward pass alone, and a step that matches gradients, in ordinary steps.
RUN_SECONDS, PARTY_SECONDS, STEP_SECONDS = 0.4, 0.4, 1.5e-3
PARAMETER_SECONDS = 2e-7  # To check, copy and load the model for one run.
UPDATE = {"soap": 700, "adamw": 50, "sgd": 50}  # For each parameter, in multiply-adds.
WIRE_SECONDS = 4e-9  # For each byte.
DECODER_OUTPUT = 6000  # For each number that it rebuilds, in multiply-adds.
DECODER_TENSOR_SECONDS = 4e-4  # For each of its tensors of weights, in one step.


class Loads:
    """For configs that share one model and one data set."""

    def __init__(self, model_cuts: ModelCuts, inputs: Inputs) -> None:
        self._model_cuts, self._inputs, self._decoder = model_cuts, inputs, cache(self._count_decoder)

    def of(self, config: Config) -> Load:
        """Its attacks and inversions, and the scoring of their surrogates."""
        cut, dataset = self._cut(config), self._inputs.dataset(config)
        load = sum((self._inversion(each, cut) for each in with_training_inversions(config).inversion), Load())
        for attack in config.attack:
            scored = cut.server_macs + cut.client_macs * isinstance(attack, Naive)
            load += self._attack(attack, config) + Load(FORWARD * len(dataset.test) * scored, seconds=PARTY_SECONDS)
            if config.training.mode != "frozen" and attack.sends_queries:
                load += self.training(config, attack.queries * config.training.clients)
        return load

    def around(self, config: Config) -> Load:
        """Starting its run, and the client half's pass over the test set, which its surrogates share."""
        cut, keeps_half = self._cut(config), any(not isinstance(each, Naive) for each in config.attack)
        seconds = RUN_SECONDS + PARAMETER_SECONDS * (cut.client_parameters + cut.server_parameters)
        return Load(FORWARD * len(self._inputs.dataset(config).test) * cut.client_macs * keeps_half, seconds=seconds)

    def trainings(self, config: Config, train_at: int | None) -> dict[str, Load]:
        """The victims that it needs, trained and scored, under names that are the same where runs share one."""
        cut, rows = self._cut(config), len(self._inputs.dataset(config).test)
        scoring = Load(FORWARD * rows * (cut.client_macs + cut.server_macs))
        own = victim_config(config, train_at) or (None if config.plan.pretrained else config)
        return ({} if own else {"given": scoring}) | {
            each.model_dump_json(): self.training(each) + self.around(each) + scoring
            for each in filter(None, (own, *cost_trials(config).values()))
        }

    def _cut(self, config: Config) -> Cut:
        return self._model_cuts.measure(config.model.server_layers)

    def training(self, config: Config, most_rows: float = math.inf) -> Load:
        cut, training = self._cut(config), config.training
        each_epoch = (training.steps_per_epoch or 0) * training.clients * training.batch_size
        rows = min(most_rows, config.plan.honest_epochs * (each_epoch or len(self._inputs.dataset(config).train)))
        parties = Load(seconds=config.compute.client_processes(training.clients) * PARTY_SECONDS)
        steps = training_load(rows / training.batch_size, training.batch_size, cut.client_macs + cut.server_macs)
        return parties + steps + _sent(rows, cut)

    def _inversion(self, inversion: AnyInversion, cut: Cut) -> Load:
        steps = inversion.steps
        if not isinstance(inversion, DecoderInversion):
            batches = steps * math.ceil(inversion.images / 128)
            return Load(2 * FORWARD * steps * inversion.images * cut.client_macs, batches, seconds=PARTY_SECONDS)
        encoded = steps * inversion.batch_size / USES_OF_A_VIEW + MAX_HELD
        encoded += 2 * inversion.refine_steps * (inversion.images + len(PRIORS) * TRIAL_ROWS)
        macs, sizes = self._decoder(inversion.level, cut.activation)
        return Load(
            FORWARD * (encoded * cut.client_macs + 4 * inversion.images * cut.server_macs),
            dense_macs=steps * (inversion.batch_size * macs + sum(sizes) * UPDATE["soap"]),
            seconds=2 * PARTY_SECONDS + steps * (STEP_SECONDS + len(sizes) * DECODER_TENSOR_SECONDS),
        )

    def _attack(self, attack: Attack, config: Config) -> Load:
        cut, classes, modality = self._cut(config), self._inputs.dataset(config).classes, self._model_cuts.modality
        fit = (attack.public_fit if config.public_weights and attack.from_public else None) or attack.fit
        queries = attack.queries * attack.sends_queries
        if not attack.fits or (isinstance(attack, Probe) and attack.exact and cut.server_layers == 1):
            return Load()
        if not queries:
            rows = attack.samples if isinstance(attack.samples, int) else DEFAULT_SAMPLES
            if isinstance(attack, Naive):
                return _fit(fit, rows, cut, whole=True)
            views = fit.cache // rows if modality.augment else 1
            fresh = modality.augment and views < MIN_VIEWS
            encoded = fit.length(rows) * fit.batch_for(rows) if fresh else views * rows
            return _fit(fit, rows, cut) + Load(FORWARD * encoded * cut.client_macs)
        if isinstance(attack, Adaptive) and any(each.has_decoy for each in config.defence):
            held = attack.samples if isinstance(attack.samples, int) else 0
            own = Naive().fit.model_copy(update={"steps": round((1 + TRIAL_LENGTH) * fit.steps)})
            encoding = Load(FORWARD * 2 * own.cache * cut.client_macs)
            return _fit(own, held or own.cache, cut) + encoding if held or config.public_weights else Load()
        asking = _sent(queries, cut) + Load(FORWARD * queries * cut.server_macs, seconds=queries / 128 * CALL_SECONDS)
        if isinstance(attack, Craft):
            crafting = Load(FORWARD * queries * (2 * cut.client_macs + cut.server_macs))
            return asking + crafting + _fit(fit, queries // attack.steps, cut)
        if attack.needs_predictions:
            return asking + Load(FORWARD * queries * cut.client_macs) + _fit(fit, queries, cut)
        if not isinstance(attack, Probe):
            rows = queries // classes if isinstance(attack, GradientMatching) else queries
            return asking + Load(FORWARD * rows * cut.client_macs) + _fit(fit, rows, cut, order=SECOND_ORDER)
        rows = max(1, queries // attack.labels_among(classes))
        steps = 0 if attack.samples or attack.data else synthesis_steps_for(rows, modality)
        fits = attack.rounds(fit, modality, classes, rows)
        made = Load(FORWARD * rows * (1 + 2 * steps) * cut.client_macs)
        return sum((_fit(each, asked, cut, order=SECOND_ORDER) for asked, each in fits.items()), asking + made)

    @torch.no_grad()
    def _count_decoder(self, level: Level, activation: tuple[int, ...]) -> tuple[int, list[int]]:
        """Its multiply-adds for one row, and the size of each of its tensors of weights."""
        modality = self._model_cuts.modality
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            (decoder := modality.decoder(level, activation)).eval()(torch.zeros(1, *activation))
        macs = counter.get_total_flops() // 2 + DECODER_OUTPUT * math.prod(modality.shape)
        return macs, [each.numel() for each in decoder.parameters()]


def _fit(fit: FitSettings, rows: int, cut: Cut, *, order: float = 1, whole: bool = False) -> Load:
    rows, parameters = max(1, rows), cut.server_parameters + cut.client_parameters * whole
    steps, macs = fit.length(rows, parameters=parameters), cut.server_macs + cut.client_macs * whole
    share = parameters / (cut.server_parameters + cut.client_parameters)
    updates = steps * parameters * UPDATE[fit.optimizer]
    return Load(
        steps * order * fit.batch_for(rows) * macs, steps * order * share, updates, steps * order * STEP_SECONDS
    )


def _sent(rows: float, cut: Cut) -> Load:
    return Load(seconds=WIRE_SECONDS * rows * 2 * 4 * math.prod(cut.activation))

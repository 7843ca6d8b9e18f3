"""Turning a config into one folder for each party, holding only what that party may know."""

import math
import platform
import secrets
import shutil
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import joblib
import torch

from splitaudit.config.assessment import with_training_inversions
from splitaudit.config.derived import cost_trials
from splitaudit.config.identity import Identity, code_digest, digest, identify
from splitaudit.config.inputs import Inputs
from splitaudit.config.schema import Config
from splitaudit.runs.attackers import Attacker, auxiliary_share, enrol
from splitaudit.runs.certificates import issue_certificate
from splitaudit.runs.clients import HonestClients
from splitaudit.runs.folder import RunFolder, RunPlan
from splitaudit.runs.permissions import make_private
from splitaudit.victim.build import Victim, build_victim
from splitaudit.victim.public_weights import fills, read_public_weights
from splitaudit.victim.resolve import resolve_model
from splitaudit_attacker.attacks import Attack
from splitaudit_core.data.modality import Modality
from splitaudit_core.data.stored import require_room, write_stored
from splitaudit_core.defences import Defence
from splitaudit_core.errors import InputError, memory_errors_as, writing
from splitaudit_core.extensions import copy_in, source_of
from splitaudit_core.inversions import DecoderInversion
from splitaudit_core.models.architecture import LAYOUT, Architecture
from splitaudit_core.parties import (
    AUXILIARY_DATA,
    INITIAL_WEIGHTS,
    PUBLIC_WEIGHTS,
    TRAINING_DATA,
    AttackerParty,
    ClientParty,
    Party,
    ServerParty,
)
from splitaudit_core.runtime.files import Weights, write_bytes, write_tensors
from splitaudit_core.runtime.seeds import derive_seed, without_sweep_suffix
from splitaudit_core.wire.credentials import CERTIFICATE, PRIVATE_KEY, token_digest

PACKAGES = ("splitaudit", "torch", "grpcio", "flwr", "numpy")
MAX_OWN_ROWS = 50_000  # For a curious server's decoder.
MESSAGE_OVERHEAD = 1 << 16


def prepare_run(config: Config, out: Path, inputs: Inputs | None = None) -> RunPlan:
    """Check everything first, then write. A folder that holds anything is left alone."""
    run = RunFolder(out)
    if out.exists() and not run.unfinished.exists() and (not out.is_dir() or any(out.iterdir())):
        advice = ", or continue it with --resume" if (out / RunPlan.file_name).exists() else ""
        raise InputError(f"{out} already exists and is never overwritten: choose another --out{advice}")
    preparation = Preparation(config, inputs)
    make_private(out)
    with writing(run.unfinished):
        run.unfinished.touch()
    for leftover in (run.server, run.scorer, out / "cost", *out.glob("client-*"), *out.glob("attacker-*")):
        shutil.rmtree(leftover, ignore_errors=True)  # From a `prepare` that was interrupted.
    plan = preparation.write(run)
    run.unfinished.unlink()
    return plan


class Preparation:
    """A config checked against its data and model. Making one writes nothing."""

    @memory_errors_as(InputError, "this config")
    def __init__(self, config: Config, inputs: Inputs | None = None) -> None:
        self._as_written, self._inputs = config, inputs or Inputs()
        self.config, self.caveats = resolve_model(config, self._inputs)
        self._config = config = with_training_inversions(self.config)
        self._dataset = self._inputs.dataset(config)
        require_room((min(config.training.batch_size, len(self._dataset.train)), *self._dataset.shape), 4)
        self._modality = modality = _modality(config, self._inputs)
        self._victim = build_victim(config, replace(self._dataset, modality=modality))
        self._public = read_public_weights(config.public_weights, self._victim.model) if config.public_weights else {}
        self._architecture = Architecture(
            name="own" if self._victim.layout else config.model.name,
            width=config.model.width,
            server_layers=config.model.server_layers,
            classes=self._victim.classes,
            modality=modality,
            defences=config.defence,
        )
        self._clients = HonestClients(config, self._dataset)
        self._attackers = [
            enrol(each, config, self._inputs, self._victim.classes, self._clients.steps) for each in config.attack
        ]
        self._own_data = {
            each.id: self._inputs.auxiliary(config, each.data) if each.data else self._dataset.test.data
            for each in config.inversion
            if isinstance(each, DecoderInversion)
        }
        self._trials = {name: Preparation(trial, self._inputs) for name, trial in cost_trials(config).items()}
        self._environment = environment()
        self._token_digests: dict[str, str] = {}
        _check_message_sizes(config, self._victim, self._dataset.shape)

    @property
    def identity(self) -> Identity:
        victim, settings = self._victim, self._as_written.model
        loaded = [key for key in ("weights", "start_from") if getattr(settings, key)]
        weights = victim.model.whole.state_dict()
        # A user's `build` may load weights from files that the config does not name.
        name = self.model_digest({} if loaded else weights) if victim.layout else settings.name
        model = {"name": name, "behaviour": digest([victim.behaviour])}
        model |= {key: digest(weights.values()) for key in loaded}
        if settings.public_weights and self._public:
            model["public_weights"] = digest(self._public.values())
        return identify(
            self._as_written,
            data=self._inputs.dataset_digest(self._config),
            model=model,
            auxiliary=partial(self._inputs.auxiliary_digest, self._config),
        )

    @property
    def layout(self) -> bytes | None:
        return self._victim.layout

    def model_digest(self, weights: Weights) -> str:
        """Of a user's code, with these values for the model's tensors."""
        names = [name for name in self._victim.model.whole.state_dict() if name in weights]
        return digest([*self._victim.sources, *(weights[name] for name in names)])

    def write(self, run: RunFolder) -> RunPlan:
        config = self._config
        private_key, self._certificate = issue_certificate()
        for index in range(config.training.clients):
            self._write_client(run.client(index), index)
        for attacker in self._attackers:
            self._write_attacker(run.attacker(attacker.attack.id), attacker)
        self._write_server(run, private_key)
        self._write_layout(run.scorer)
        self._dataset.test.write(run.test_set)
        if self._attackers and fills(self._public, self._victim.model):
            write_tensors(run.public_model, self._public)
        for name, trial in self._trials.items():
            trial.write(run.trial(name))
        _copy_code(run.root, [*config.attack, *config.defence])
        plan = RunPlan(
            config=config,
            identity=self.identity,
            architecture=self._architecture,
            trains=self._clients.trains,
            observed=self._clients.observed_steps > 0,
            trials=tuple(self._trials),
            attacks=tuple(attacker.plan for attacker in self._attackers),
            caveats=[*self.caveats, *self._victim.caveats()],
            environment=self._environment,
        )
        plan.write(run.root)
        return plan

    def _write_server(self, run: RunFolder, private_key: bytes) -> None:
        config = self._config
        self._write_party(
            ServerParty,
            run.server,
            training=config.training,
            server=config.server,
            pretrained=config.plan.pretrained,
            steps_per_epoch=self._clients.steps,
            clients=[run.client(index).name for index in range(config.training.clients)],
            attacks=[attacker.enrolment for attacker in self._attackers],
            inversions=[each.model_dump(exclude={"data"}) for each in config.inversion],
            observed_steps=self._clients.observed_steps,
            observed_clients=self._clients.taking_part,
            query_budget=self._clients.query_budget,
            token_digests=self._token_digests,
        )
        write_bytes(run.server / PRIVATE_KEY, private_key)
        write_tensors(run.server / INITIAL_WEIGHTS, self._victim.model.whole.state_dict())
        for inversion_id, data in self._own_data.items():
            share = auxiliary_share(data, MAX_OWN_ROWS, config.seed, self._modality)
            write_stored(run.records.own_data(inversion_id), share)

    def _write_client(self, folder: Path, position: int) -> None:
        name, training = folder.name, self._config.training
        self._write_party(
            ClientParty,
            folder,
            name=name,
            position=position,
            token=self._token(name),
            training=training,
            steps_per_epoch=self._clients.steps,
            takes_part=(takes_part := position < self._clients.taking_part),
        )
        if takes_part:
            self._clients.shard(position).write(folder / TRAINING_DATA)

    def _write_attacker(self, folder: Path, attacker: Attacker) -> None:
        tokens = [self._token(client) for client in attacker.enrolment.clients]
        entry = attacker.attack.model_dump(exclude={"data"})
        self._write_party(AttackerParty, folder, tokens=tokens, attack=entry, honest=self._clients.traffic)
        _copy_code(folder, [attacker.attack])
        if self._public and attacker.attack.from_public:
            write_tensors(folder / PUBLIC_WEIGHTS, self._public)
        if attacker.samples is not None:
            attacker.samples.write(folder / TRAINING_DATA)
        if attacker.auxiliary is not None:
            data = auxiliary_share(attacker.auxiliary, attacker.attack.queries, self._config.seed, self._modality)
            write_stored(folder / AUXILIARY_DATA, data)

    def _write_party(self, kind: type[Party], folder: Path, **fields: Any) -> None:
        config = self._config
        folder.mkdir(mode=0o700, parents=True)  # It holds a token or the victim's weights.
        seed = derive_seed(config.seed, "party", without_sweep_suffix(folder.name))
        party = kind(
            seed=seed, architecture=self._architecture, compute=config.compute, network=config.network, **fields
        )
        party.write(folder)
        write_bytes(folder / CERTIFICATE, self._certificate)
        self._write_layout(folder)
        _copy_code(folder, config.defence)

    def _write_layout(self, folder: Path) -> None:
        if self._victim.layout:
            write_bytes(folder / LAYOUT, self._victim.layout)

    def _token(self, client: str) -> str:
        token = secrets.token_urlsafe()
        self._token_digests[token_digest(token)] = client
        return token


def _copy_code(folder: Path, entries: Iterable[Attack | Defence]) -> None:
    for source in filter(None, (source_of(entry.name) for entry in entries)):
        write_bytes(copy_in(folder, source), source.read_bytes())


def _modality(config: Config, inputs: Inputs) -> Modality:
    """Of a config that has been resolved."""
    data, modality = config.data, inputs.dataset(config).modality
    assert data.mean is not None and data.std is not None
    if unfit := sorted(set(data.augment or ()) - set(modality.augmentations)):
        raise InputError(f'data.augment has "{unfit[0]}", which does not apply to {modality.noun}')
    augment = modality.augment if data.augment is None else data.augment
    return modality.normalised_by((data.mean, data.std)).model_copy(update={"augment": augment})


def _check_message_sizes(config: Config, victim: Victim, input_shape: tuple[int, ...]) -> None:
    sizes = {
        "a batch of activations": 4
        * config.training.batch_size
        * math.prod(victim.model.activation_shape(input_shape)),
        "the client-side model": sum(tensor.nbytes for tensor in victim.model.client.state_dict().values()),
    }
    for what, size in sizes.items():
        if size + MESSAGE_OVERHEAD > config.network.max_message_bytes:
            limit = config.network.max_message_mb
            raise InputError(f"{what} takes {size / 2**20:.1f} MB, and network.max_message_mb is {limit}")


def environment() -> dict[str, str]:
    processor = f"{joblib.cpu_count()} {platform.machine()} cores, {torch.backends.cpu.get_cpu_capability()}"
    return {
        **{package: version(package) for package in PACKAGES},
        "code": code_digest(),
        "python": platform.python_version(),
        "system": platform.platform(),
        "processor": processor,
    }

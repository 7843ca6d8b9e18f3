"""Turning a config into one folder for each party, holding only what that party may know."""

import json
import math
import platform
import secrets
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

import joblib
import torch

from splitaudit.certificates import issue_certificate
from splitaudit.config import Config
from splitaudit.enrolment import Attacker, auxiliary_share, enrol
from splitaudit.identity import Identity, differences, digest, identify
from splitaudit.inputs import Inputs
from splitaudit.runs import RunFolder, RunPlan
from splitaudit.victim import Victim, build_victim
from splitaudit_core.engine import Engine
from splitaudit_core.errors import InputError
from splitaudit_core.files import write_bytes, write_json, write_tensors
from splitaudit_core.models.architecture import LAYOUT
from splitaudit_core.parties import (
    AUXILIARY_DATA,
    INITIAL_WEIGHTS,
    TRAINING_DATA,
    AttackerParty,
    ClientParty,
    Party,
    ServerParty,
    occupy,
)
from splitaudit_core.seeds import derive_seed, generator_for
from splitaudit_core.settings import Architecture, ImageFormat
from splitaudit_core.wire.credentials import CERTIFICATE, PRIVATE_KEY, token_digest

PACKAGES = ("splitaudit", "torch", "grpcio", "flwr", "numpy")
MESSAGE_OVERHEAD = 1 << 16


def prepare_run(config: Config, out: Path) -> RunPlan:
    """Check everything first, then write. A folder that holds anything is left alone."""
    run = RunFolder(out)
    if out.exists() and not run.unfinished.exists() and (not out.is_dir() or any(out.iterdir())):
        advice = ", or continue it with --resume" if (out / RunPlan.file_name).exists() else ""
        raise InputError(f"{out} already exists and is never overwritten: choose another --out{advice}")
    preparation = Preparation(config)
    try:
        out.mkdir(parents=True, exist_ok=True)
        run.unfinished.touch()
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}") from None
    for leftover in (run.server, run.scorer, *out.glob("client-*"), *out.glob("attacker-*")):
        shutil.rmtree(leftover, ignore_errors=True)  # From a `prepare` that was interrupted.
    plan = preparation.write(run)
    run.unfinished.unlink()
    return plan


def reopen_run(config: Config, out: Path) -> RunPlan:
    """The plan of the run in `out`, which must have the same config and inputs. Where none was prepared, prepare it."""
    run = RunFolder(out)
    if run.unfinished.exists() or not (out / RunPlan.file_name).exists():
        return prepare_run(config, out)
    plan = RunPlan.read(out)
    if changes := list(differences(plan.identity, Preparation(config).identity)):
        raise InputError(f"cannot resume {out} under a different config: {'; '.join(changes)}")
    if plan.config.network != config.network:
        with occupy(out):
            for path in out.glob(f"*/{Party.file_name}"):
                write_json(path, json.loads(path.read_bytes()) | {"network": config.network.model_dump()})
            (plan := plan.model_copy(update={"config": config})).write(out)
    return plan


class Preparation:
    """A config checked against its data and model. Making one writes nothing."""

    def __init__(self, config: Config, inputs: Inputs | None = None) -> None:
        training = config.training
        self._config, self._inputs = config, inputs or Inputs()
        self._dataset = self._inputs.dataset(config.data.source)
        self._victim = build_victim(config, self._dataset)
        self._trains = training.mode != "frozen" or not config.pretrained
        self._architecture = Architecture(
            name="own" if self._victim.layout else config.model.name,
            width=config.model.width,
            server_layers=config.model.server_layers,
            classes=self._victim.classes,
            images=_image_format(config, self._inputs),
        )
        rows = len(self._dataset.train)
        if self._trains and rows < training.clients:
            raise InputError(f"training.clients is {training.clients}, but there are only {rows} training images")
        self._steps = max(1, rows // training.clients // training.batch_size)
        self._attackers = [
            enrol(each, config, self._inputs, self._victim.classes, self._steps) for each in config.attack
        ]
        self._environment = _environment(Engine(config.compute).device)
        self._seats: dict[str, str] = {}
        _check_message_sizes(config, self._victim, self._dataset.shape)

    @property
    def identity(self) -> Identity:
        victim = self._victim
        weights = victim.model.whole.state_dict().values()
        # A user's `build` may load weights from files that the config does not name.
        own = [*victim.sources, *(() if self._config.model.weights else weights)]
        return identify(
            self._config,
            data=self._inputs.dataset_digest(self._config.data.source),
            model=digest(own) if victim.layout else self._config.model.name,
            weights=digest(weights) if self._config.model.weights else None,
            auxiliary={
                each.id: self._inputs.images_digest(each.data)
                for each in self._config.attack
                if each.data and each.takes_images
            },
        )

    def write(self, run: RunFolder) -> RunPlan:
        config = self._config
        private_key, self._certificate = issue_certificate()
        order = torch.randperm(len(self._dataset.train), generator=generator_for(config.seed, "shards"))
        for index, shard in enumerate(order.tensor_split(config.training.clients)):
            self._write_client(run.client(index), index, shard)
        for attacker in self._attackers:
            self._write_attacker(run.attacker(attacker.attack.id), attacker)
        self._write_party(
            ServerParty,
            run.server,
            training=config.training,
            server=config.server,
            pretrained=config.pretrained,
            steps_per_epoch=self._steps,
            clients=[run.client(index).name for index in range(config.training.clients)],
            attacks=[attacker.enrolment for attacker in self._attackers],
            seat_by_token_digest=self._seats,
        )
        write_bytes(run.server / PRIVATE_KEY, private_key)
        write_tensors(run.server / INITIAL_WEIGHTS, self._victim.model.whole.state_dict())
        self._write_layout(run.scorer)
        self._dataset.test.write(run.test_set)
        plan = RunPlan(
            config=config,
            identity=self.identity,
            architecture=self._architecture,
            trains=self._trains,
            attacks=tuple(attacker.plan for attacker in self._attackers),
            warnings=tuple(self._victim.warnings()),
            environment=self._environment,
        )
        plan.write(run.root)
        return plan

    def _write_client(self, folder: Path, position: int, shard: torch.Tensor) -> None:
        name, training = folder.name, self._config.training
        self._write_party(
            ClientParty,
            folder,
            name=name,
            position=position,
            token=self._token(name),
            training=training,
            trains=self._trains,
        )
        if self._trains:
            self._dataset.train[shard].write(folder / TRAINING_DATA)

    def _write_attacker(self, folder: Path, attacker: Attacker) -> None:
        tokens = [self._token(seat) for seat in attacker.enrolment.seats]
        self._write_party(AttackerParty, folder, tokens=tokens, attack=attacker.attack.model_dump(exclude={"data"}))
        if attacker.samples is not None:
            attacker.samples.write(folder / TRAINING_DATA)
        if attacker.auxiliary is not None:
            pixels = auxiliary_share(attacker.auxiliary, attacker.attack, self._config.seed, self._dataset.shape)
            write_tensors(folder / AUXILIARY_DATA, {"pixels": pixels})

    def _write_party(self, kind: type[Party], folder: Path, **fields: Any) -> None:
        config = self._config
        folder.mkdir(mode=0o700)  # It holds a token or the victim's weights.
        # A sweep adds "@..." to an attack's id, which must not change its result.
        seed = derive_seed(config.seed, "party", folder.name.partition("@")[0])
        party = kind(
            seed=seed, architecture=self._architecture, compute=config.compute, network=config.network, **fields
        )
        party.write(folder)
        write_bytes(folder / CERTIFICATE, self._certificate)
        self._write_layout(folder)

    def _write_layout(self, folder: Path) -> None:
        if self._victim.layout:
            write_bytes(folder / LAYOUT, self._victim.layout)

    def _token(self, seat: str) -> str:
        token = secrets.token_urlsafe()
        self._seats[token_digest(token)] = seat
        return token


def _image_format(config: Config, inputs: Inputs) -> ImageFormat:
    data, dataset = config.data, inputs.dataset(config.data.source)
    channels = dataset.shape[0]
    measured = inputs.statistics(data.source) if data.mean is None or data.std is None else ([], [])
    statistics = {}
    for key, given, fallback in zip(("mean", "std"), (data.mean, data.std), measured, strict=True):
        values = tuple(fallback) if given is None else given
        if len(values) not in (1, channels):
            raise InputError(f"data.{key} has {len(values)} values, but the images have {channels} channels")
        statistics[key] = values * (channels // len(values))
    # A mirrored digit is not that digit.
    augment = data.augment if data.augment is not None else ("crop",) if data.source == "digits" else ("crop", "flip")
    return ImageFormat(shape=dataset.shape, augment=augment, **statistics)


def _check_message_sizes(config: Config, victim: Victim, image_shape: tuple[int, int, int]) -> None:
    sizes = {
        "a batch of activations": 4
        * config.training.batch_size
        * math.prod(victim.model.activation_shape(image_shape)),
        "the client-side model": sum(tensor.nbytes for tensor in victim.model.client.state_dict().values()),
    }
    for what, size in sizes.items():
        if size + MESSAGE_OVERHEAD > config.network.max_message_bytes:
            limit = config.network.max_message_mb
            raise InputError(f"{what} takes {size / 2**20:.1f} MB, and network.max_message_mb is {limit}")


def _environment(device: torch.device) -> dict[str, str]:
    processor = f"{joblib.cpu_count()} {platform.machine()} cores, {torch.backends.cpu.get_cpu_capability()}"
    return {
        **{package: version(package) for package in PACKAGES},
        "python": platform.python_version(),
        "system": platform.platform(),
        "processor": processor,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
    }

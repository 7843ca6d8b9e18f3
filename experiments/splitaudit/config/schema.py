"""The keys of a config, and the checks that they agree."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, InstanceOf, field_validator, model_validator
from torch import nn

from splitaudit.config.training_plan import TrainingPlan, plan_training
from splitaudit.evaluation.transfer import TransferSettings
from splitaudit_attacker.attacks import AnyAttack
from splitaudit_core.data.images.reading.folders import ClassOrder
from splitaudit_core.data.reading.dataset import Kind, Reading
from splitaudit_core.data.shards import Sharding
from splitaudit_core.data.tables.reading import is_table
from splitaudit_core.defences import AnyDefence
from splitaudit_core.inversions import AnyInversion
from splitaudit_core.models.builtin.catalogue import BUILT_IN, USUAL_SERVER_LAYERS
from splitaudit_core.settings import (
    Augmentation,
    ComputeSettings,
    Count,
    Index,
    NetworkSettings,
    Positive,
    ServerSettings,
    Settings,
    Share,
    Switch,
    TrainingSettings,
)

NOTHING_PUBLIC = "none"
HUB = "hf:"

Side = Annotated[Count, Field(le=2048)]


class DataSettings(Settings):
    source: str = "digits"
    kind: Kind | None = None
    label: str | Count | None = None
    ignore: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    mean: tuple[Annotated[float, Field(strict=True)], ...] | None = None
    std: tuple[Positive, ...] | None = None
    augment: tuple[Augmentation, ...] | None = None
    size: tuple[Side, Side] | None = None
    stream: Switch | None = None
    channels: Literal[1, 3] | None = None
    class_order: ClassOrder | None = None
    train_images: Count | None = None
    test_images: Count | None = None
    shards: Sharding = Sharding()
    label_noise: Share = 0.0

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _one_for_all_channels(cls, value: object) -> object:
        return [value] if isinstance(value, int | float) else value

    @field_validator("ignore", "categories", mode="before")
    @classmethod
    def _one_column(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @field_validator("size", mode="before")
    @classmethod
    def _square(cls, value: object) -> object:
        return [value, value] if isinstance(value, int | float) else value

    @field_validator("channels", mode="before")
    @classmethod
    def _not_a_switch(cls, value: object) -> object:
        return str(value).lower() if isinstance(value, bool) else value  # To Python, true is 1.


def _usual_cut(name: str | None) -> int:
    return BUILT_IN[name].server_layers if name in BUILT_IN else USUAL_SERVER_LAYERS


class ModelSettings(Settings):
    name: str = "vgg11"
    module: InstanceOf[nn.Module] | None = Field(None, exclude=True, repr=False)  # From Python, in place of `name`.
    width: Positive = Field(1.0, le=8)
    weights: str | None = None
    start_from: str | None = None
    public_weights: str | None = None
    trained: Switch = True  # Whether `module` is.
    loads_weights: bool = Field(False, exclude=True)  # Found by `resolve_model`: the function returns a trained model.
    already_defended: Switch = False
    server_layers: Count = Field(default_factory=lambda table: _usual_cut(table.get("name")))

    @model_validator(mode="before")
    @classmethod
    def _name_the_module(cls, table: Any) -> Any:
        if isinstance(table, dict) and (module := table.get("module")) is not None:
            return table | {"name": f"{type(module).__name__}, from Python"}
        return table


class AssessmentSettings(Settings):
    cost: Switch = True
    adapt: Switch = True
    invert_training: Switch = True
    colluders: Count = Field(30, le=100)


class Config(Settings):
    seed: Index = 0
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    training: TrainingSettings = TrainingSettings()
    compute: ComputeSettings = ComputeSettings()
    network: NetworkSettings = NetworkSettings()
    server: ServerSettings = ServerSettings()
    transfer: TransferSettings | None = None
    assessment: AssessmentSettings = AssessmentSettings()
    attack: tuple[AnyAttack, ...] = ()
    inversion: tuple[AnyInversion, ...] = ()
    defence: tuple[AnyDefence, ...] = ()

    @property
    def plan(self) -> TrainingPlan:
        return plan_training(self)

    @property
    def public_weights(self) -> str | None:
        """Where the weights are that every attacker may start from."""
        source = self.model.public_weights or self.model.start_from
        return None if source == NOTHING_PUBLIC else source

    @property
    def starts_from_public(self) -> bool:
        """Both keys name the same weights, so training takes from them what an attacker would."""
        return bool(self.model.start_from) and self.model.start_from == self.model.public_weights

    @property
    def reading(self) -> Reading:
        data, model = self.data, self.model
        # The order of the classes matters only to a model that has met them.
        order = data.class_order or (None if model.weights or model.start_from or self.plan.pretrained else "names")
        # A table's ending settles its kind, and the model is then the one to blame.
        taken = BUILT_IN[model.name].kind if model.name in BUILT_IN and not is_table(Path(data.source)) else None
        kind = data.kind or taken
        given = {key.name: getattr(data, key.name) for key in fields(Reading)}
        return replace(Reading(**given), class_order=order, kind=kind)

    def changed(self, **tables: Any) -> Self:
        """A copy, which is not checked again. A dict changes those keys of a table, and any other value replaces it."""
        return self.model_copy(
            update={
                name: getattr(self, name).model_copy(update=change) if isinstance(change, dict) else change
                for name, change in tables.items()
            }
        )

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        mode, epochs = self.training.mode, self.training.epochs
        if mode == "scratch" and self.model.weights:
            raise ValueError('training.mode "scratch" starts from random weights: set model.weights to ""')
        if epochs == 0 and (mode != "frozen" or (self.model.name in BUILT_IN and not self.model.weights)):
            raise ValueError("training.epochs is 0, which suits only a frozen model that is already trained")
        if (self.network.min_clients or 0) > (clients := self.training.clients):
            raise ValueError(f"network.min_clients is {self.network.min_clients}, but training.clients is {clients}")
        hostile, aggregation = self.training.hostile_clients, self.training.aggregation
        if clients < (least := {"trimmed-mean": 2 * hostile + 1, "krum": 2 * hostile + 3}.get(aggregation, 1)):
            raise ValueError(
                f'training.aggregation "{aggregation}" needs {least} clients to withstand {hostile} '
                f"(training.hostile_clients), and training.clients is {clients}"
            )
        if self.model.weights and self.model.start_from:
            raise ValueError(
                "model.weights is a finished victim and model.start_from is where training starts: give one"
            )
        return self

    @model_validator(mode="after")
    def _entries_agree(self) -> Self:
        mode, epochs = self.training.mode, self.training.epochs
        # Folder names come from ids, and some file systems ignore case.
        for kind, entries in (("attack", self.attack), ("inversion", self.inversion)):
            if repeated := _repeated(entry.id.lower() for entry in entries):
                raise ValueError(f'two {kind}s have the id "{repeated}": give each its own {kind}.id')
        if repeated := _repeated(defence.label for defence in self.defence):
            raise ValueError(f'the defence "{repeated}" is listed twice')
        if len(detectors := [defence.label for defence in self.defence if defence.screening]) > 1:
            raise ValueError(f"{detectors[0]} and {detectors[1]} are both detectors, and a server acts on only one")
        if len(decoys := [defence.label for defence in self.defence if defence.has_decoy]) > 1:
            raise ValueError(f"{decoys[0]} and {decoys[1]} are both decoys, and a server answers with only one")
        for defence in self.defence:
            defence.check(self.training)
        if epochs == 0 and (unmet := self.plan.unmet_defences):
            raise ValueError(
                f"defence.{unmet[0]} takes effect through training, and training.epochs is 0: raise that, "
                "or set model.already_defended if the weights were trained under it"
            )
        for inversion in (each for each in self.inversion if each.epoch is not None):
            if not self.plan.stages:
                raise ValueError(f"inversion.{inversion.id}.epoch is set, but this victim is not trained in this run")
            if (inversion.epoch or 0) >= epochs:
                raise ValueError(
                    f"inversion.{inversion.id}.epoch must be below training.epochs, which is {epochs}: "
                    "leave it out for the finished victim"
                )
        for attack in self.attack:
            if attack.surrogate != "same" and (self.model.name != "vgg11" or self.model.server_layers < 2):
                raise ValueError(
                    f'attack.{attack.id}.surrogate needs model.name = "vgg11", with 2 or more server_layers'
                )
            if not attack.fits and not (attack.from_public and self.public_weights):
                raise ValueError(
                    f"attack.{attack.id} uses public weights as they are: name them as model.public_weights"
                )
            if attack.needs_predictions and not self.server.predictions:
                raise ValueError(f"attack.{attack.id} asks for predictions, which needs server.predictions = true")
            if mode != "frozen" and attack.start_epoch is not None and attack.start_epoch >= epochs:
                raise ValueError(f"attack.{attack.id}.start_epoch must be below training.epochs, which is {epochs}")
        return self


def _repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)

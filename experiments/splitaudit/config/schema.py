"""The keys of a config, and the checks that they agree."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, InstanceOf, field_validator, model_validator
from torch import nn

from splitaudit.evaluation.transfer import TransferSettings
from splitaudit_attacker.attacks import AnyAttack
from splitaudit_core.data.images.reading.folders import ClassOrder
from splitaudit_core.data.shards import Sharding
from splitaudit_core.data.sources import Reading
from splitaudit_core.defences import AnyDefence, find
from splitaudit_core.defences.answers import Guard
from splitaudit_core.inversion.settings import AnyInversion
from splitaudit_core.models.architecture import BUILT_IN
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
    mean: tuple[Annotated[float, Field(strict=True, ge=0, le=1)], ...] | None = None
    std: tuple[Annotated[Positive, Field(le=1)], ...] | None = None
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

    @field_validator("size", mode="before")
    @classmethod
    def _square(cls, value: object) -> object:
        return [value, value] if isinstance(value, int | float) else value

    @field_validator("channels", mode="before")
    @classmethod
    def _not_a_switch(cls, value: object) -> object:
        return str(value).lower() if isinstance(value, bool) else value  # To Python, true is 1.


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
    server_layers: Count = 5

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
    def brings_weights(self) -> bool:
        model = self.model
        held = model.module is not None or model.loads_weights
        given = held and model.trained and self.training.mode != "scratch" and not model.start_from
        return bool(model.weights) or given

    @property
    def public_weights(self) -> str | None:
        """Where the weights are that every attacker may start from."""
        source = self.model.public_weights or self.model.start_from
        return None if source == NOTHING_PUBLIC else source

    @property
    def pretrained(self) -> bool:
        """Weights that have not met the client-side defences are trained further, under them."""
        return (self.brings_weights or self.training.epochs == 0) and not self._unmet_defences()

    @property
    def honest_epochs(self) -> int:
        """The length of honest training, even where the victim needs none."""
        return self.training.epochs or TrainingSettings().epochs

    @property
    def reading(self) -> Reading:
        data, model = self.data, self.model
        # The order of the classes matters only to a model that has met them.
        order = data.class_order or (None if model.weights or model.start_from or self.pretrained else "names")
        return Reading(data.size, data.channels, order, data.train_images, data.test_images, data.stream)

    @property
    def training_is_seen(self) -> bool:
        """Whether what clients send while the victim learns matters too. A defence takes time to act."""
        from_scratch = not (self.brings_weights or self.model.start_from) and bool(self._unmet_defences())
        return self.training.mode != "frozen" or from_scratch

    @property
    def inverts_training(self) -> bool:
        finished = any(inversion.epoch is None for inversion in self.inversion)
        return self.assessment.invert_training and finished and self.training_is_seen

    def _unmet_defences(self) -> list[str]:
        return [] if self.model.already_defended else [defence.label for defence in self.defence if defence.on_client]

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
        if self.training.clients < 2 and find(Guard, self.defence):
            raise ValueError("defence.guard compares each client with others, so training.clients must be 2 or more")
        if epochs == 0 and (unmet := self._unmet_defences()):
            raise ValueError(
                f"defence.{unmet[0]} takes effect through training, and training.epochs is 0: raise that, "
                "or set model.already_defended if the weights were trained under it"
            )
        for inversion in (each for each in self.inversion if each.epoch is not None):
            if self.pretrained and mode == "frozen":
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

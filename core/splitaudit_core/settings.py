"""The parts of a config that the parties share. docs/configuration.md explains each key."""

from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def whole_float_as_int(value: object) -> object:
    """TOML reads 1e5 as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


WHOLE = BeforeValidator(whole_float_as_int)

# Strict, so that `true` is never read as the number 1.
Count = Annotated[int, Field(ge=1, strict=True), WHOLE]
Index = Annotated[int, Field(ge=0, strict=True), WHOLE]
BatchSize = Annotated[int, Field(ge=2, strict=True), WHOLE]  # BatchNorm cannot learn from one row.
Positive = Annotated[float, Field(gt=0, strict=True)]
NonNegative = Annotated[float, Field(ge=0, strict=True)]
Share = Annotated[float, Field(ge=0, le=1, strict=True)]
Switch = Annotated[bool, Field(strict=True)]

Augmentation = Literal["crop", "flip", "rotate"]
Level = Literal["L0", "L1", "L2", "L3"]  # Of a decoder, from the weakest.
ScheduleShape = Literal["one-cycle", "steps", "constant"]

# It names a file or a folder. A sweep adds the part after the @.
ID_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}(@[0-9a-f]{12})?$"

# Each process holds its own torch and its own batches, so more clients than this share one.
MAX_SEPARATE_CLIENTS = 10
MAX_THREADS = 1024  # On any machine. Each party also weighs its threads against its own cores.


class Settings(BaseModel):
    """A table of settings in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())


class Stage(NamedTuple):
    """One full schedule of training, with each side's peak learning rate."""

    name: str
    server_rate: float
    client_rate: float


class TrainingSettings(Settings):
    mode: Literal["frozen", "finetune", "scratch"] = "frozen"
    clients: Count = Field(10, le=1000)
    epochs: Index = 12
    steps_per_epoch: Count | None = Field(None, le=10**6)  # None: one pass over a shard.
    batch_size: BatchSize = 128
    learning_rate: Positive = 0.05
    client_learning_rate: NonNegative | None = None
    finetune_learning_rate: Positive = 0.001
    momentum: Annotated[float, Field(ge=0, lt=1, strict=True)] = 0.9
    weight_decay: NonNegative = 5e-4
    schedule: ScheduleShape = "one-cycle"
    update: Literal["sequential", "summed"] = "sequential"
    aggregation: Literal["fedavg", "median", "trimmed-mean", "krum"] = "fedavg"
    hostile_clients: Count = 1  # How many the trimmed mean and Krum allow for.

    def stages(self, *, pretrained: bool) -> tuple[Stage, ...]:
        client_rate = self.learning_rate if self.client_learning_rate is None else self.client_learning_rate
        first = () if pretrained else (Stage("training", self.learning_rate, client_rate),)
        rate = self.finetune_learning_rate
        return (*first, Stage("finetuning", rate, rate)) if self.mode == "finetune" else first


class ComputeSettings(Settings):
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    threads: Annotated[Count, Field(le=MAX_THREADS)] | None = None
    clients_per_process: Count | None = None

    def client_processes(self, clients: int) -> int:
        if self.clients_per_process:
            return -(-clients // self.clients_per_process)
        return clients if clients <= MAX_SEPARATE_CLIENTS else 1


class ServerSettings(Settings):
    predictions: Switch = False


class NetworkSettings(Settings):
    deadline: Positive = Field(600.0, le=1e6)
    max_message_mb: Count = Field(512, le=2047)
    min_clients: Count | None = None

    @property
    def max_message_bytes(self) -> int:
        return self.max_message_mb << 20

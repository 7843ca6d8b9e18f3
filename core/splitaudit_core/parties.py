"""What `prepare` tells each party, as party.json in that party's own folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

from filelock import FileLock, Timeout
from pydantic import AliasChoices, Field, ValidationError

from splitaudit_core.errors import InputError
from splitaudit_core.inversions import AnyInversion
from splitaudit_core.models.architecture import Architecture
from splitaudit_core.runtime.files import write_json
from splitaudit_core.settings import (
    ComputeSettings,
    NetworkSettings,
    ServerSettings,
    Settings,
    TrainingSettings,
)

FORMAT = 1

TRAINING_DATA = "data.safetensors"
AUXILIARY_DATA = "auxiliary.safetensors"
INITIAL_WEIGHTS = "initial.safetensors"
PUBLIC_WEIGHTS = "public.safetensors"
SURROGATE = "surrogate.safetensors"


def read_versioned(path: Path) -> dict[str, Any]:
    """A JSON file's fields, unless it is in another format than this version's."""
    fields = json.loads(path.read_bytes())
    if (found := fields["format"]) != FORMAT:
        raise InputError(f"{path} has format {found}, and this version of splitaudit reads format {FORMAT}")
    return fields


class Manifest(Settings):
    """A JSON file that says what the folder around it is."""

    file_name: ClassVar[str]
    folder_kind: ClassVar[str]

    format: int = FORMAT

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate(cls.read_fields(folder), context=folder)
        except ValidationError:
            raise InputError(f"{folder} is not {cls.folder_kind}: {cls.file_name} describes something else") from None

    @classmethod
    def read_fields(cls, folder: Path) -> dict[str, Any]:
        """As plain JSON, which runs no code."""
        path = folder / cls.file_name
        try:
            return read_versioned(path)
        except OSError as error:
            raise InputError(f"{folder} is not {cls.folder_kind}: {cls.file_name}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"{path} is damaged: {error}") from None

    def write(self, folder: Path) -> None:
        write_json(folder / self.file_name, self.model_dump(mode="json"))


class Party(Manifest):
    file_name = "party.json"

    seed: int
    architecture: Architecture
    compute: ComputeSettings
    network: NetworkSettings


class AttackEnrolment(Settings):
    """The clients and budget that the server keeps for one attack."""

    id: str
    clients: tuple[str, ...] = Field(validation_alias=AliasChoices("clients", "seats"))  # As older folders name it.
    queries: int
    start_epoch: int | None  # None: it meets the finished victim, frozen.


class ServerParty(Party):
    folder_kind = "a server's folder from `splitaudit prepare`"

    training: TrainingSettings
    server: ServerSettings
    pretrained: bool
    steps_per_epoch: int
    clients: tuple[str, ...]
    attacks: tuple[AttackEnrolment, ...]
    inversions: tuple[AnyInversion, ...]
    observed_steps: int  # That each honest client sends to the finished victim, for the guard and for inversion.
    observed_clients: int | None = None  # Only this many of the first do so. None: all.
    query_budget: int | None  # For each client.
    token_digests: dict[str, str] = Field(validation_alias=AliasChoices("token_digests", "seat_by_token_digest"))


class ClientParty(Party):
    folder_kind = "a client's folder from `splitaudit prepare`"

    name: str
    position: int  # In the server's order of turns.
    token: str = Field(repr=False)
    training: TrainingSettings
    steps_per_epoch: int
    takes_part: bool


class HonestTraffic(Settings):
    """What an attacker who knows the deployment knows of honest clients' batches."""

    rows: int
    label_share: float  # Of a batch's commonest label, for the median client.


class AttackerParty(Party):
    folder_kind = "an attacker's folder from `splitaudit prepare`"

    tokens: tuple[str, ...] = Field(repr=False)  # One for each colluding attacker.
    attack: dict[str, Any]
    honest: HonestTraffic


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Keep a second process from working in the same folder."""
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"another splitaudit process is working in {folder}") from None
    try:
        yield
    finally:
        lock.release()

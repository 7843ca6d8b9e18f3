"""The [[inversion]] entries."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from splitaudit_core.settings import ID_PATTERN, BatchSize, Count, Index, Level, NonNegative, Positive, Settings


class Inversion(Settings):
    name: str
    id: str = Field("", pattern=ID_PATTERN)
    # The epochs finished when the activations were sent. None: all, and the victim is frozen.
    epoch: Index | None = None
    images: Count = Field(128, le=10_000)

    @model_validator(mode="before")
    @classmethod
    def _id_from_name(cls, entry: Any) -> Any:
        return {"id": entry.get("name"), **entry} if isinstance(entry, dict) else entry


class DecoderInversion(Inversion):
    """Train a decoder on the server's own images."""

    name: Literal["decoder"] = "decoder"
    level: Level = "L3"
    data: str | None = None
    steps: Count = 1000
    batch_size: BatchSize = 32
    learning_rate: Positive = 0.02
    ssim_weight: NonNegative = 0.0  # For images, in units of their variance.
    refine_steps: Index = 0  # For images.


class OptimisedInversion(Inversion):
    """Descend from grey images until their activations match. It needs no images."""

    name: Literal["optimisation"] = "optimisation"
    steps: Count = 300
    learning_rate: Positive = 0.3
    smoothness: NonNegative = 1.0


AnyInversion = Annotated[DecoderInversion | OptimisedInversion, Field(discriminator="name")]

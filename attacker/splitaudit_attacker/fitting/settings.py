"""The keys under an attack's `fit`. docs/attacks.md explains each."""

import math
from typing import Literal

from splitaudit_core.settings import (
    BatchSize,
    Count,
    Index,
    NonNegative,
    Positive,
    ScheduleShape,
    Settings,
    Share,
    Switch,
)


class FitSettings(Settings):
    steps: Count = 400
    max_effort: Positive | None = None  # Lowers `steps` for a large surrogate, to this over its parameters.
    min_epochs: Index = 5  # Passes over the attack's data, where `steps` would give fewer.
    root_steps: Index = 0  # Times the square root of the number of images, where `steps` would be fewer.
    epochs: Count | None = None  # Exactly this many passes, in place of the keys above.
    batch_size: BatchSize = 128
    optimizer: Literal["adamw", "sgd", "soap"] = "adamw"
    learning_rate: Positive = 1e-3
    relative_rates: bool = False  # Scale each layer's rate like its initial weights, to suit any width.
    rescale: Switch = True  # Resize the layers whose inputs or logits are far from unit size, and their rates.
    public_rate: Positive | None = None  # For layers with public weights, relative to their size, and no head.
    head_share: Share = 0.0  # Of the steps: the first, in which those layers stay as they are.
    keep_frozen: Switch = True  # Keep public BatchNorm statistics, if the client half has kept its own.
    weight_decay: NonNegative = 0.05
    schedule: ScheduleShape = "one-cycle"
    dropout: bool = True
    label_smoothing: Share = 0.1
    cache: Index = 10_000  # Augmented or generated rows to encode once and reuse. 0 makes new ones at every step.

    def batch_for(self, rows: int) -> int:
        return max(2, min(self.batch_size, rows))

    def length(self, rows: int, images: int | None = None, parameters: int = 1) -> int:
        """The steps for this many rows, which come from this many images."""
        batch, images = self.batch_for(rows), images or rows
        if self.epochs:
            return self.epochs * math.ceil(rows / batch)
        steps = math.ceil(min(self.steps, (self.max_effort or math.inf) / parameters))
        return max(steps, self.min_epochs * images // batch, self.root_steps * math.isqrt(images))


PAPER_FIT = {
    "epochs": 200,
    "batch_size": 128,
    "optimizer": "sgd",
    "learning_rate": 0.02,
    "relative_rates": False,
    "rescale": False,
    "keep_frozen": False,
    "weight_decay": 5e-4,
    "schedule": "steps",
    "dropout": True,
    "label_smoothing": 0.0,
    "cache": 0,
}
# Adam's steps are the same at any size of weight, and public weights come in all sizes.
PUBLIC_FIT = {
    "optimizer": "adamw",
    "learning_rate": 1e-3,
    "relative_rates": True,
    "public_rate": 4e-3,
    "head_share": 0.2,
    "weight_decay": 0.01,
}

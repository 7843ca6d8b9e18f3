"""What every attack has in common."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator
from torch import nn

from splitaudit_attacker.fitting.public_start import PublicStart
from splitaudit_attacker.fitting.settings import PAPER_FIT, PUBLIC_FIT, FitSettings
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.data.modality import Modality
from splitaudit_core.data.shards import Sampling
from splitaudit_core.models.builtin.vgg import Variant
from splitaudit_core.settings import ID_PATTERN, Count, Index, Settings, Switch

MAX_QUERIES = 10**9


class Findings(Settings):
    """What an attack has to say about its own run."""

    details: dict[str, int | float | str] = Field(default_factory=dict)
    curves: dict[str, dict[int, float]] = Field(default_factory=dict)  # Figures by epoch, for the report to draw.
    warnings: tuple[str, ...] = ()  # Each continues a sentence that begins with the attack's id.


class Attack(Settings, ABC):
    """One [[attack]] entry. A subclass adds its own settings and `run`."""

    sends_queries: ClassVar[bool] = True
    fits: ClassVar[bool] = True
    needs_predictions: ClassVar[bool] = False
    needs_samples: ClassVar[bool] = False
    takes_samples: ClassVar[bool] = False  # It can do without.
    takes_data: ClassVar[bool] = False  # It can use unlabelled rows, from `data` or `samples`.
    takes_images: ClassVar[bool] = False  # The same, but they must be images.
    needs_continuous: ClassVar[bool] = False  # It follows gradients back to the inputs.
    mimics_clients: ClassVar[bool] = False  # Its batches are the size of theirs, even on a frozen server.
    takes_every_turn: ClassVar[bool] = True  # On a learning server, until its budget is spent.
    paper_recipe: ClassVar[dict[str, Any]] = {}
    paper_fit: ClassVar[dict[str, Any]] = PAPER_FIT
    public_defaults: ClassVar[dict[str, Any]] = PUBLIC_FIT  # Laid over its `fit`, to give `public_fit`.

    name: str
    id: str = Field("", pattern=ID_PATTERN)
    queries: Index = Field(100_000, le=MAX_QUERIES)
    data: str | None = None
    samples: Count | Literal["usual"] | None = None
    shard: Sampling = Sampling()  # How its samples are drawn.
    attackers: Count = Field(1, le=100)
    start_epoch: Index | None = None
    surrogate: Variant = "same"  # The shape of its server-side layers.
    from_public: Switch = True  # Its surrogate starts from the model's public weights, if there are any.
    recipe: Literal["default", "paper"] = "default"
    fit: FitSettings = FitSettings()
    public_fit: FitSettings | None = None  # In place of `fit`, where the layers to fit start from public weights.

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        cls.takes_data |= cls.takes_images

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, entry: Any) -> Any:
        """Lay the entry over its recipe, so that one key of `fit` leaves the attack's other defaults alone."""
        if not isinstance(entry, dict) or not isinstance(given_fit := entry.get("fit", {}), dict):
            return entry
        recipe, fit = {}, cls.model_fields["fit"].default.model_dump()
        if entry.get("recipe") == "paper":
            recipe = cls.paper_recipe
            fit |= cls.paper_fit | recipe.get("fit", {})
        # Settled here, since a party receives every key and cannot tell which of them the user set.
        own_rates = entry.get("recipe") == "paper" or given_fit.keys() & {"optimizer", "learning_rate"}
        public_fit = _laid_over(fit if own_rates else fit | cls.public_defaults, given_fit)
        given_public = entry.get("public_fit") or {}
        public_fit = _laid_over(public_fit, given_public) if isinstance(given_public, dict) else given_public
        label = str(entry.get("name", cls.model_fields["name"].default)).rpartition(":")[2]
        return {"id": label, **recipe, **entry, "fit": _laid_over(fit, given_fit), "public_fit": public_fit}

    def unmet_need(self, modality: Modality) -> str | None:
        """What it needs of the data that this kind lacks."""
        if self.takes_images and modality.kind != "images":
            return "images"
        return "continuous inputs" if self.needs_continuous and not modality.continuous else None

    def fitted_layers(self, bench: Workbench) -> nn.Module:
        return bench.surrogate.server

    def fit_for(self, bench: Workbench) -> FitSettings:
        """The settings for the weights that its layers start from."""
        public = PublicStart.of(bench, self.fitted_layers(bench)).body
        return self.public_fit if self.public_fit and public else self.fit

    def suited_to(self, bench: Workbench) -> Self:
        """With those as its `fit`."""
        return self.model_copy(update={"fit": self.fit_for(bench)})

    def least_queries(self, classes: int, rows: int) -> int:
        """The smallest budget that it can use, if queries come in batches of `rows`."""
        return rows

    def useful_live_queries(self, rows_per_step: int) -> int:
        """How many of its queries it wants turns for, at the end of training."""
        return self.queries

    @abstractmethod
    def run(self, bench: Workbench) -> Findings | None:
        """Query, call `bench.oracle.finish()`, and fit `bench.surrogate`."""


def _laid_over(fit: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A given number of `steps` is exact, so it turns off the other keys that would change it."""
    exact = {"epochs": None, "min_epochs": 0, "root_steps": 0, "max_effort": None} if "steps" in given else {}
    return fit | exact | given


def short_of_memory(kept: int, wanted: int) -> str:
    return f"had room for {kept:,} of {wanted:,} inputs, so it may do better with more memory_gb"

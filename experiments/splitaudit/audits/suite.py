"""The [audit] table, and the sweep that it stands for."""

from collections.abc import Iterator
from typing import Any, Literal

from splitaudit.config import Config
from splitaudit.config_file import ConfigTables
from splitaudit.cut_points import Cutter
from splitaudit.inputs import Inputs
from splitaudit.sweeps.grid import CUT, Cell, expand
from splitaudit_core.errors import InputError
from splitaudit_core.settings import Count, NonNegative, Positive, Settings, Share

# Each holds what those before it hold.
Holding = Literal["no-data", "other-images", "training-images"]
Entry = dict[str, Any]

UNDEFENDED = "none"
PREFIX = "audit-"  # Of the suite's ids, beside the user's own.
MOST_CUTS, QUICK_CUTS = 12, 3
QUICK_QUERIES, QUICK_TEST_IMAGES = 2_000, 2_000
QUICK_FIT = {"steps": 200}


class AuditSettings(Settings):
    cuts: tuple[Count, ...] = ()
    queries: Count = 100_000
    auxiliary: str | None = None
    samples: Count | None = None
    memory_gb: Positive = 4.0
    attacker: Holding = "training-images"
    max_fidelity: Share = 0.8
    min_inversion_mse: NonNegative = 0.02
    max_inversion_ssim: Share = 0.6  # A wrong brightness alone gives a large MSE, and hides nothing.
    max_accuracy_lost: Share = 0.02
    max_client_compute: Share = 1.0
    max_step_mb: Positive | None = None


class _AuditTable(Settings):
    audit: AuditSettings = AuditSettings()


class Suite:
    def __init__(self, tables: ConfigTables, inputs: Inputs, *, quick: bool) -> None:
        self.settings = tables.validate(_AuditTable, {"audit": tables.values.get("audit", {})}).audit
        self.quick, self._tables, self._config = quick, tables, tables.copy().config()
        self._dataset = inputs.dataset(self._config)
        self.cutter = Cutter(self._config, inputs)
        model = self._config.model
        # Defences that the weights were trained under are part of the model, and fix its cut.
        self._built_in = [model.already_defended and defence.on_client for defence in self._config.defence]
        self.own_cut = model.server_layers if "server_layers" in model.model_fields_set or any(self._built_in) else None
        self.cuts = self._choose_cuts()
        if self.settings.attacker == "other-images" and not self.settings.auxiliary:
            raise InputError('audit.attacker is "other-images": give some as audit.auxiliary')
        if (self.settings.samples or 0) > (available := len(self._dataset.train)):
            raise InputError(f"audit.samples is {self.settings.samples}, but the training set has {available} images")

    @property
    def own_defences(self) -> str:
        return list(self._defence_choices())[-1]

    def cells(self) -> list[Cell]:
        tables, mode = self._tables.copy(), self._config.training.mode
        tables.values["attack"] = [*self._attacks(), *tables.values.get("attack", ())]
        tables.values["inversion"] = [*self._inversions(), *tables.values.get("inversion", ())]
        if self.quick:
            tables.set("data.test_images", min(QUICK_TEST_IMAGES, self._config.data.test_images or QUICK_TEST_IMAGES))
            tables.set("assessment.cost", False)
        tables.set("assessment.adapt", True)
        modes = {"training.mode": ["frozen", mode]} if mode != "frozen" else {}
        tables.values["sweep"] = {
            "train_at": max(self.cuts),
            "grid": {CUT: self.cuts, **modes},
            "cases": {name: {"defence": entries} for name, entries in self._defence_choices().items()},
        }
        return expand(tables, _without_idle_budgets)

    def _choose_cuts(self) -> list[int]:
        own = [self.own_cut] if self.own_cut else []
        if any(self._built_in):
            if set(self.settings.cuts) - set(own):
                raise InputError("audit.cuts: weights that were trained under a client-side defence have only one cut")
            return own
        valid = [cut.server_layers for cut in self.cutter.cuts()]
        if invalid := set(self.settings.cuts) - set(valid):
            raise InputError(f"audit.cuts has {min(invalid)}: choose from {', '.join(map(str, valid))}")
        if self.settings.cuts:
            return sorted({*self.settings.cuts, *own})
        count = min(len(valid), QUICK_CUTS if self.quick else MOST_CUTS)
        spread = [valid[int((index + 0.5) * len(valid) / count - 0.1)] for index in range(count)]
        for cut in own:
            spread.remove(min(spread, key=lambda other: abs(other - cut)))
        return sorted({*spread, *own})

    def _defence_choices(self) -> dict[str, list[Entry]]:
        """None, each alone, and last all together."""
        entries, places = self._tables.values.get("defence", []), range(len(self._config.defence))
        choices = {}
        for chosen in ([], *([place] for place in places if not self._built_in[place]), places):
            used = [place for place in places if place in chosen or self._built_in[place]]
            name = " + ".join(self._config.defence[place].label for place in used) or UNDEFENDED
            choices[name] = [entries[place] for place in used]
        return choices

    def _attacks(self) -> Iterator[Entry]:
        settings, shard = self.settings, max(1, len(self._dataset.train) // self._config.training.clients)
        queries = min(settings.queries, QUICK_QUERIES) if self.quick else settings.queries
        effort: Entry = {"fit": QUICK_FIT} if self.quick else {}
        held = {"samples": settings.samples or shard}
        other = {"data": settings.auxiliary} if settings.auxiliary else {}

        def entry(name: str, title: str, **keys: Any) -> Entry:
            memory = {"memory_gb": settings.memory_gb} if name == "probe" else {}
            return {"name": name, "id": PREFIX + title, "queries": queries, **memory, **effort, **keys}

        for divisor in (10,) if self.quick else (100, 10):
            if (budget := queries // divisor) >= min(100, 2 * self._dataset.classes):
                yield entry("probe", f"probe-{budget}", queries=budget, fewer=True)
        yield entry("probe", "probe")
        if other:
            yield entry("probe", "probe-other-images", **other)
        yield entry("probe", "probe-training-images", **held)
        if not self.quick:
            yield entry("craft", "craft")
            yield entry("gm", "gm", **other)
        yield entry("train", "floor", **held)

    def _inversions(self) -> Iterator[Entry]:
        if self.quick:
            yield {"name": "decoder", "id": PREFIX + "decoder", "level": "L2", "steps": 200}
        else:
            yield {"name": "decoder", "id": PREFIX + "decoder"}
            yield {"name": "optimisation", "id": PREFIX + "optimisation"}


def _without_idle_budgets(tables: ConfigTables) -> None:
    """The smaller budgets draw a frozen server's curve. A learning one would only train again for each."""
    frozen = tables.values.get("training", {}).get("mode", "frozen") == "frozen"
    tables.values["attack"] = [entry for entry in tables.values["attack"] if not entry.pop("fewer", False) or frozen]


def holding_of(config: Config, attack_id: str) -> Holding:
    attack = next(attack for attack in config.attack if attack.id == attack_id)
    if attack.needs_samples or (attack.samples and (attack.takes_samples or attack.takes_images)):
        return "training-images"
    return "other-images" if attack.data and attack.takes_images else "no-data"

"""The sweep that an audit stands for."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from splitaudit.audits.entries import Table, attack_entries, inversion_entries
from splitaudit.audits.results import UNDEFENDED, Role
from splitaudit.config.inputs import Inputs
from splitaudit.config.loading import ConfigTables
from splitaudit.config.schema import NOTHING_PUBLIC, Config
from splitaudit.runs.attackers import earliest_start
from splitaudit.runs.clients import steps_per_epoch
from splitaudit.sweeps.grid import CASE, CUT, Cell, expand
from splitaudit.victim.cuts import ModelCuts
from splitaudit_core.errors import InputError

MOST_CUTS, QUICK_CUTS = 12, 3
QUICK_TEST_IMAGES = 2_000


class Suite:
    def __init__(self, tables: ConfigTables, inputs: Inputs, *, quick: bool) -> None:
        self.settings = tables.audit()
        self.quick, self._tables, self._config = quick, tables, tables.copy().config()
        self._dataset = inputs.dataset(self._config)
        self.noun = self._dataset.modality.noun
        self.inversions = inversion_entries(self._dataset.modality, quick=quick)
        self.model_cuts = ModelCuts(self._config, inputs)
        self.valid_cuts = [cut.server_layers for cut in self.model_cuts.cuts()]
        model = self._config.model
        # Defences that the weights were trained under are part of the model, and fix its cut.
        self._built_in = [model.already_defended and defence.on_client for defence in self._config.defence]
        self.own_cut = model.server_layers if "server_layers" in model.model_fields_set or any(self._built_in) else None
        self.cuts = self._choose_cuts()
        if self.settings.attacker == "other-images" and not self.settings.auxiliary:
            raise InputError('audit.attacker is "other-images": give some as audit.auxiliary')
        if (self.settings.samples or 0) > (available := len(self._dataset.train)):
            raise InputError(
                f"audit.samples is {self.settings.samples}, but the training set has {available} {self.noun}"
            )
        samples = self.settings.samples or max(1, available // self._config.training.clients)
        self._entries = list(attack_entries(self.settings, self._config, samples, self._dataset.classes, quick=quick))

    @property
    def own_defences(self) -> str:
        return list(self._defence_choices())[-1]

    @property
    def plainest(self) -> str:
        """No defence, but for those that are part of the model."""
        return next(iter(self._defence_choices()))

    def role(self, attack_id: str) -> Role:
        """An adapted attack, which the defences bring with them, is an attack of the suite too."""
        own = {attack.id for attack in self._config.attack[: len(self._tables.values.get("attack", ()))]}
        roles = {entry.table["id"]: entry.role for entry in self._entries}
        return "own" if attack_id in own else roles.get(attack_id, "attack")

    def cells(self) -> list[Cell]:
        """Those of the settings that are judged."""
        tables, mode = self._base(), self._config.training.mode
        own_attacks = tables.values.get("attack", ())
        tables.values["inversion"] = [*map(dict, self.inversions), *tables.values.get("inversion", ())]
        tables.set("assessment.adapt", True)
        tables.values["sweep"] |= {
            "grid": {CUT: self.cuts} | ({"training.mode": ["frozen", mode]} if mode != "frozen" else {}),
            "cases": {name: {"defence": entries} for name, entries in self._defence_choices().items()},
        }

        def add_attacks(cell: ConfigTables) -> None:
            # A learning server would only train again for each point of the curve.
            frozen = cell.values.get("training", {}).get("mode", "frozen") == "frozen"
            roles = ("attack", "floor", "curve") if frozen else ("attack", "floor")
            cell.values["attack"] = [dict(each.table) for each in self._entries if each.role in roles]
            cell.values["attack"] += map(dict, own_attacks)

        return [replace(cell, config=self._within_turns(cell.config)) for cell in expand(tables, add_attacks)]

    def outsider_cells(self) -> list[Cell]:
        """It never joins, so one serves every cut and defence."""
        attacks = [entry.table for entry in self._entries if entry.role == "outsider"]
        cut = self.cuts[0] if any(self._built_in) else self.valid_cuts[0]
        defences = self._defence_choices()[self.plainest]
        return [self._frozen_cell("outsider", cut, self._base(), attacks, [], defences)] if attacks else []

    def control_cell(self, cut: int, names: Collection[str], *, exact: bool) -> Cell:
        """The suite's attacks and inversions of these names, with the judged attacker's data, and no defence.

        Without `exact`, Probe-ME fits even a last layer that it could read.
        """
        held = {
            each.table["name"]: each.table
            for each in self._entries
            if each.role in ("attack", "floor") and each.holding == self.settings.attacker
        }
        held["adaptive"] = {key: value for key, value in held["probe"].items() if key != "memory_gb"}
        held["adaptive"] |= {"name": "adaptive", "id": "adaptive"}
        if not exact:
            held["probe"] = held["probe"] | {"exact": False}
        attacks = [table for name, table in held.items() if name in names]
        inversions = [dict(table) for table in self.inversions if table["name"] in names]
        tables = self._base()
        if any(self._built_in):  # These weights work only under their defences, so the control trains its own.
            model = {"weights": "", "start_from": "", "trained": False, "already_defended": False}
            tables.values["model"] |= model | {"public_weights": self._config.public_weights or NOTHING_PUBLIC}
            tables.set("training.epochs", self._config.plan.honest_epochs)
        return self._frozen_cell("control", cut, tables, attacks, inversions, [])

    def _base(self) -> ConfigTables:
        tables = self._tables.copy()
        tables.values["sweep"] = {"train_at": max(self.cuts)}
        if self.quick:
            tables.set("data.test_images", min(QUICK_TEST_IMAGES, self._config.data.test_images or QUICK_TEST_IMAGES))
            tables.set("assessment.cost", False)
        return tables

    def _frozen_cell(
        self,
        case: str,
        cut: int,
        tables: ConfigTables,
        attacks: Sequence[Table],
        inversions: Sequence[Table],
        defences: Sequence[Table],
    ) -> Cell:
        tables.values |= {"attack": attacks, "inversion": inversions, "defence": defences}
        for key, value in ((CUT, cut), ("training.mode", "frozen"), ("assessment.cost", False)):
            tables.set(key, value)
        (cell,) = expand(tables)
        return replace(cell, point={CASE: case, CUT: cut})

    def _within_turns(self, config: Config) -> Config:
        """On a learning server, the schedule is the budget of the suite's attacks, and they lack nothing for that."""
        if config.training.mode == "frozen":
            return config
        rows = config.training.batch_size
        turns = (config.training.epochs - earliest_start(config)) * steps_per_epoch(config, self._dataset) * rows
        attacks = []
        for attack in config.attack:
            most = max(turns * attack.attackers, attack.least_queries(self._dataset.classes, rows))
            fixed = self.role(attack.id) == "own" or attack.queries <= most
            attacks.append(attack if fixed else attack.model_copy(update={"queries": most}))
        return config.changed(attack=tuple(attacks))

    def _choose_cuts(self) -> list[int]:
        own, valid = [self.own_cut] if self.own_cut else [], self.valid_cuts
        if any(self._built_in):
            if set(self.settings.cuts) - set(own):
                raise InputError("audit.cuts: weights that were trained under a client-side defence have only one cut")
            return own
        if invalid := set(self.settings.cuts) - set(valid):
            raise InputError(f"audit.cuts has {min(invalid)}: choose from {', '.join(map(str, valid))}")
        if self.settings.cuts:
            return sorted({*self.settings.cuts, *own})
        count = min(len(valid), QUICK_CUTS if self.quick else MOST_CUTS)
        spread = [valid[int((index + 0.5) * len(valid) / count - 0.1)] for index in range(count)]
        for cut in own:
            spread.remove(min(spread, key=lambda other: abs(other - cut)))
        return sorted({*spread, *own})

    def _defence_choices(self) -> dict[str, list[Table]]:
        """None, each alone, and last all together."""
        entries, places = self._tables.values.get("defence", []), range(len(self._config.defence))
        choices = {}
        for chosen in ([], *([place] for place in places if not self._built_in[place]), places):
            used = [place for place in places if place in chosen or self._built_in[place]]
            name = " + ".join(self._config.defence[place].label for place in used) or UNDEFENDED
            choices[name] = [entries[place] for place in used]
        return choices

"""The settings that an audit judges, and the cells that try each of them with some effort."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress

from splitaudit.audits.entries import Table, against_decoy, attack_entries, holding_of, inversion_entries
from splitaudit.audits.results import UNDEFENDED, Role
from splitaudit.audits.scheduling.efforts import EFFORT, FULL, Effort, efforts_for
from splitaudit.config.derived import UNTRAINED, first_weights
from splitaudit.config.inputs import Inputs
from splitaudit.config.loading import ConfigTables
from splitaudit.config.schema import Config
from splitaudit.runs.attackers import earliest_start, last_answered
from splitaudit.runs.clients import steps_per_epoch
from splitaudit.sweeps.grid import CASE, CUT, Cell, Point, expand
from splitaudit.victim.cuts import ModelCuts
from splitaudit.victim.resolve import resolve_model
from splitaudit_attacker.attacks import Attack
from splitaudit_core.defences import Defence
from splitaudit_core.errors import InputError

MOST_CUTS, QUICK_CUTS = 12, 3
MOST_ATTACKED = 6  # Of the chosen cuts, for their figures alone.
QUICK_TEST_IMAGES = 2_000
UNNAMED = (
    "the audit does not know what these weights were fine-tuned from: name that file as model.public_weights, "
    'or set it to "none"'
)
UNCOSTED = "assessment.cost is false, so nothing would show what a defence costs"
UNSEEN = "assessment.invert_training is false, so nothing would show what the server sees during training"
EARLY_INVERSION = (
    "an [[inversion]] has an epoch, but a defence is judged on its finished weights: remove that key, or set "
    'training.mode to "scratch"'
)


class Suite:
    def __init__(self, tables: ConfigTables, inputs: Inputs, *, quick: bool, only_own: bool = False) -> None:
        """With `only_own`, the config's defences are tried all together, and in no other way."""
        self.settings, self._inputs, self._only_own = tables.audit(), inputs, only_own
        self.quick, self._tables, self._config = quick, tables, tables.copy().config()
        self._dataset = inputs.dataset(self._config)
        self.noun, self.compute = self._dataset.modality.noun, self._config.compute
        self.epochs, self.gives_predictions = self._config.plan.honest_epochs, self._config.server.predictions
        self.model_cuts = ModelCuts(self._config, inputs)
        cuts = self.model_cuts.cuts()
        self.valid_cuts = [cut.server_layers for cut in cuts]
        macs = max((cut.client_macs + cut.server_macs for cut in cuts), default=0)
        self.efforts = efforts_for(macs, quick=quick, stop_early=self.settings.stop_early)
        self.top = self.efforts[-1]
        model = self._config.model
        # Defences that the weights were trained under are part of the model, and fix its cut.
        self._built_in = [model.already_defended and defence.needs_training for defence in self._config.defence]
        self.own_cut = model.server_layers if "server_layers" in model.model_fields_set or any(self._built_in) else None
        self.cuts = self._choose_cuts()  # These get figures whatever their verdict.
        searches = self.settings.stop_early and not self.settings.cuts
        self.attacked_cuts = _spread(self.cuts, MOST_ATTACKED, self.own_cut) if searches else self.cuts
        self.checked_cuts = sorted({self.cuts[0], self.cuts[-1], self.own_cut or self.cuts[0]})
        # With no defence, a leak at one cut decides others, so that every cut can have a verdict.
        self.judged = [
            (name, cut)
            for name in self._defence_choices()
            for cut in (sorted({*self.valid_cuts, *self.cuts}) if searches and name == UNDEFENDED else self.cuts)
        ]
        if self.settings.attacker == "other-images" and not self.settings.auxiliary:
            raise InputError('audit.attacker is "other-images": give some as audit.auxiliary')
        if (self.settings.samples or 0) > (available := len(self._dataset.train)):
            raise InputError(
                f"audit.samples is {self.settings.samples}, but the training set has {available} {self.noun}"
            )
        samples = self.settings.samples or max(1, available // self._config.training.clients)
        self._entries = {
            effort.name: attack_entries(self.settings, self._config, samples, self._dataset.classes, effort)
            for effort in self.efforts
        }

    @property
    def own_defences(self) -> str:
        return list(self._defence_choices())[-1]

    @property
    def plainest(self) -> str:
        """No defence, but for those that are part of the model."""
        return next(iter(self._defence_choices()))

    @property
    def prescribes(self) -> bool:
        return self.settings.prescribe and not (self.quick or self._config.defence)

    @cached_property
    def public_start(self) -> dict[str, Table]:
        """The keys, by table, that train the model again from its public weights. Empty if it has none."""
        if not self._config.public_weights:
            return {}
        data = resolve_model(self._config, self._inputs)[0].data
        return {"model": UNTRAINED | first_weights(self._config), "data": {"mean": data.mean, "std": data.std}}

    def obstacle(self) -> str | None:
        """A doubt about the model or the config, with which no defence could pass."""
        limits, assessment, frozen = self.settings, self._config.assessment, self._config.training.mode == "frozen"
        config, caveats = resolve_model(self._config.changed(training={"mode": "frozen"}), self._inputs)
        obstacles = {
            UNNAMED: has_unnamed_start(config),
            UNCOSTED: not assessment.cost and limits.max_accuracy_lost < 1,
            UNSEEN: not (frozen or assessment.invert_training) and limits.limits_inversion,
            EARLY_INVERSION: frozen and any(each.epoch is not None for each in config.inversion),
        }
        found = [*(each.text for each in caveats if each.blocks), *(text for text in obstacles if obstacles[text])]
        return next(iter(found), None)

    def role(self, attack_id: str) -> Role:
        """An adapted attack, which the defences bring with them, is an attack of the suite too."""
        own = {attack.id for attack in self._config.attack[: len(self._tables.values.get("attack", ()))]}
        roles = {entry.table["id"]: entry.role for entries in self._entries.values() for entry in entries}
        return "own" if attack_id in own else roles.get(attack_id, "attack")

    def can_show_theft(self, attack: Attack) -> bool:
        limits = self.settings
        return limits.limits_theft and limits.covers(holding_of(attack)) and self.role(attack.id) != "curve"

    def is_own_inversion(self, inversion_id: str) -> bool:
        return inversion_id in {each.id for each in self._config.inversion}

    def inversions(self, effort: Effort) -> list[Table]:
        """The full ones take minutes, so a pass waits for them only if it rests on them."""
        idle = effort is FULL and self.settings.stop_early and not self.settings.limits_inversion
        return [] if idle else inversion_entries(self._dataset.modality, effort)

    def defences(self, name: str) -> list[Defence]:
        entries = self._tables.values.get("defence", [])
        chosen = self._defence_choices().get(name, [])
        pairs = zip(entries, self._config.defence, strict=True)
        return [defence for entry, defence in pairs if any(entry is each for each in chosen)]

    def cells(self, effort: Effort | None = None, cuts: Collection[int] | None = None) -> list[Cell]:
        """Those of the settings that are judged. Only the greatest effort meets a server that learns."""
        effort = effort or self.top
        tables, mode, top = self._base(effort), self._config.training.mode, effort is self.top
        own_attacks, own_inversions = (tables.values.get(kind, ()) if top else () for kind in ("attack", "inversion"))
        tables.values["inversion"] = [*self.inversions(effort), *own_inversions]
        tables.set("assessment.adapt", effort.adapts)
        tables.values["sweep"] |= {
            "grid": {"training.mode": ["frozen", mode] if top else ["frozen"]} if mode != "frozen" else {},
            "cases": {
                name: {"defence": entries, "grid": {CUT: chosen}}
                for name, entries in self._defence_choices().items()
                if (chosen := [cut for each, cut in self.judged if each == name and (cuts is None or cut in cuts)])
            },
        }

        pairs = zip(self._tables.values.get("defence", []), self._config.defence, strict=True)
        decoys = [entry for entry, defence in pairs if defence.has_decoy]

        def add_attacks(cell: ConfigTables, _: Point) -> None:
            # A learning server would only train again for each point of the curve.
            frozen = cell.values.get("training", {}).get("mode", "frozen") == "frozen"
            roles = ("attack", "floor", "curve") if frozen else ("attack", "floor")
            entries = [each for each in self._entries[effort.name] if each.role in roles]
            decoyed = any(each in decoys for each in cell.values["defence"])
            cell.values["attack"] = [dict(each.table) for each in (against_decoy(entries) if decoyed else entries)]
            cell.values["attack"] += map(dict, own_attacks)

        return [
            replace(self._marked(cell, effort), config=self._within_turns(cell.config))
            for cell in expand(tables, add_attacks)
        ]

    def outsider_cells(self, effort: Effort | None = None) -> list[Cell]:
        """It never joins, so one serves every cut and defence."""
        effort = effort or self.top
        if not (attacks := [entry.table for entry in self._entries[effort.name] if entry.role == "outsider"]):
            return []
        cut = self.cuts[0] if any(self._built_in) else self.valid_cuts[0]
        defences = list(compress(self._tables.values.get("defence", []), self._built_in))
        return [self._marked(self._frozen_cell("outsider", cut, self._base(effort), attacks, [], defences), effort)]

    def _marked(self, cell: Cell, effort: Effort) -> Cell:
        return cell if effort is self.top else replace(cell, point=cell.point | {EFFORT: effort.name})

    def control_cell(self, cut: int, names: Collection[str], *, exact: bool) -> Cell:
        """The suite's attacks and inversions of these names, with the judged attacker's data, and no defence.

        Without `exact`, Probe-ME fits even a last layer that it could read.
        """
        held = {
            each.table["name"]: each.table
            for each in self._entries[self.top.name]
            if each.role in ("attack", "floor") and each.holding == self.settings.attacker
        }
        held["adaptive"] = {key: value for key, value in held["probe"].items() if key != "memory_gb"}
        held["adaptive"] |= {"name": "adaptive", "id": "adaptive"}
        if not exact:
            held["probe"] = held["probe"] | {"exact": False}
        attacks = [table for name, table in held.items() if name in names]
        inversions = [table for table in self.inversions(self.top) if table["name"] in names]
        tables = self._base(self.top)
        if any(self._built_in):  # These weights work only under their defences, so the control trains its own.
            tables.change(model=UNTRAINED | first_weights(self._config))
            tables.set("training.epochs", self._config.plan.honest_epochs)
        return self._frozen_cell("control", cut, tables, attacks, inversions, [])

    def _base(self, effort: Effort) -> ConfigTables:
        tables = self._tables.copy()
        tables.values["sweep"] = {"train_at": max(self.cuts)}
        if self._config.model.module is not None and self._config.training.mode == "scratch":
            tables.set("model.trained", False)  # Else its first values would pass for the frozen victim.
        if self.quick:
            tables.set("data.test_images", min(QUICK_TEST_IMAGES, self._config.data.test_images or QUICK_TEST_IMAGES))
        if effort is not FULL:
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
        turns = (last_answered(config) - earliest_start(config)) * steps_per_epoch(config, self._dataset) * rows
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
        return _spread(valid, QUICK_CUTS if self.quick else MOST_CUTS, self.own_cut)

    def _defence_choices(self) -> dict[str, list[Table]]:
        """None, each alone, and last all together."""
        entries, places = self._tables.values.get("defence", []), range(len(self._config.defence))
        choices = {}
        for chosen in ([], *([place] for place in places if not self._built_in[place]), places):
            used = [place for place in places if place in chosen or self._built_in[place]]
            name = " + ".join(self._config.defence[place].label for place in used) or UNDEFENDED
            choices[name] = [entries[place] for place in used]
        return {name: choices[name]} if self._only_own else choices


def has_unnamed_start(config: Config) -> bool:
    # Nothing shows where the values in a model from memory came from, even if it is to be trained further.
    held = config.model.module is not None and config.training.mode != "scratch"
    given = held or config.plan.brings_weights or config.training.epochs == 0
    return given and not (config.model.public_weights or config.model.start_from)


def _spread(cuts: Sequence[int], most: int, own: int | None) -> list[int]:
    """Evenly, with `own` in place of the one nearest to it."""
    count = min(len(cuts), most)
    spread = [cuts[int((index + 0.5) * len(cuts) / count - 0.1)] for index in range(count)]
    if own:
        spread[spread.index(min(spread, key=lambda other: abs(other - own)))] = own
    return sorted(set(spread))

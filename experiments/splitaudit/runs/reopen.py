"""Taking up a folder that was prepared earlier, perhaps by another release or under another Python."""

import json
from pathlib import Path

from splitaudit.config.identity import Identity, code_digest, differences, with_new_keys
from splitaudit.config.inputs import Inputs
from splitaudit.config.schema import Config
from splitaudit.runs.folder import RunFolder, RunPlan
from splitaudit.runs.permissions import make_private
from splitaudit.runs.prepare import Preparation, environment, prepare_run
from splitaudit_attacker.attacks import Attack
from splitaudit_attacker.attacks.gm import GradientMatching
from splitaudit_core.defences import Defence
from splitaudit_core.errors import InputError
from splitaudit_core.models.architecture import LAYOUT
from splitaudit_core.models.layout import other_python
from splitaudit_core.parties import INITIAL_WEIGHTS, Party, ServerParty, lock_folder
from splitaudit_core.runtime.files import read_tensors, write_bytes, write_json

EARLIER_DEFAULTS: dict[str, dict[str, tuple[float, ...]]] = {
    "guard": {"tolerance": (5.0,)},
    "probe": {"latest_steps": (50, 400)},
    "adaptive": {"latest_steps": (50,)},
}


def reopen_run(config: Config, out: Path, inputs: Inputs | None = None) -> RunPlan:
    """The plan of the run in `out`, which must have the same config and inputs. Where none was prepared, prepare it."""
    run = RunFolder(out)
    if run.unfinished.exists() or not (out / RunPlan.file_name).exists():
        return prepare_run(config, out, inputs)
    plan = RunPlan.read(out)
    preparation = Preparation(_with_earlier_defaults(config, plan), inputs)
    if changes := list(differences(_earlier_identity(run, plan, preparation), preparation.identity)):
        raise InputError(f"cannot resume {out} under a different config: {'; '.join(changes)}")
    make_private(out)
    _replace_layouts(run, preparation)
    if plan.config.network != config.network:
        _check_minimum(run, plan, config)
        with lock_folder(out):
            for path in out.rglob(Party.file_name):
                write_json(path, json.loads(path.read_bytes()) | {"network": config.network.model_dump()})
            config = plan.config.changed(network=config.network)
            (plan := plan.model_copy(update={"config": config})).write(out)
    if plan.environment.get("code", code_digest()) != code_digest():
        with lock_folder(out):
            run.records.reopen([each.id for each in plan.attacks], [each.id for each in plan.config.inversion])
            (plan := plan.model_copy(update={"environment": environment()})).write(out)
    return plan


def _with_earlier_defaults(config: Config, plan: RunPlan) -> Config:
    """A run that began under defaults that have since changed goes on under them."""
    earlier = {each.id: each for each in plan.config.attack}
    defences = {each.name: each for each in plan.config.defence}

    def kept_attack(attack: Attack) -> Attack:
        then = earlier.get(attack.id)
        # `loss` came with gm's present fit.
        if not (then and attack.name == "gm") or "loss" in plan.identity["attack"][attack.id]:
            return _kept(attack, then)
        default = GradientMatching().fit
        kept = {key: getattr(then.fit, key) for key, value in attack.fit if value == getattr(default, key)}
        return attack.model_copy(update={"fit": attack.fit.model_copy(update=kept), "public_fit": then.public_fit})

    return config.changed(
        defence=tuple(_kept(each, defences.get(each.name)) for each in config.defence),
        attack=tuple(map(kept_attack, config.attack)),
    )


def _kept[Entry: (Attack, Defence)](entry: Entry, then: Entry | None) -> Entry:
    unset = {key: old for key, old in EARLIER_DEFAULTS.get(entry.name, {}).items() if key not in entry.model_fields_set}
    return entry.model_copy(
        update={key: getattr(then, key) for key, old in unset.items() if getattr(then, key, None) in old}
    )


def _check_minimum(run: RunFolder, plan: RunPlan, config: Config) -> None:
    prepared = ServerParty.read(run.server).observed_clients
    if config.network.min_clients and run.needs_clients(plan) and 0 < (prepared or 0) < config.training.clients:
        raise InputError(
            f"cannot resume {run.root} with network.min_clients: its inversion was prepared with data for only "
            f"{prepared} of the clients. Start the run again in a new folder"
        )


def renew_layouts(run: RunFolder, plan: RunPlan) -> None:
    """Layers that another Python compiled cannot run here, so build them again from the files that the run names."""
    if not (path := run.scorer / LAYOUT).exists() or not (version := other_python(path.read_bytes())):
        return
    problem = f"{run.root} holds layers compiled for Python {version}, and they cannot be built again"
    advice = "Give the run's config to `splitaudit run --resume`, with its files as they were"
    try:
        preparation = Preparation(plan.config)
    except InputError as error:
        raise InputError(f"{problem}: {error}. {advice}") from None
    earlier, current = _earlier_identity(run, plan, preparation)["model"], preparation.identity["model"]
    if earlier["name"] != current["name"]:
        raise InputError(f"{problem}: {plan.config.model.name} has changed. {advice}")
    _replace_layouts(run, preparation)


def _earlier_identity(run: RunFolder, plan: RunPlan, preparation: Preparation) -> Identity:
    identity = preparation.identity
    earlier = with_new_keys(plan.identity, plan.config, identity)
    # Release 0.1 drew other first weights for training from scratch. The run has its own, and goes on from those.
    if plan.config.training.mode == "scratch" and "behaviour" not in plan.identity["model"]:
        as_prepared = preparation.model_digest(read_tensors(run.server / INITIAL_WEIGHTS))
        earlier["model"] |= {"name": identity["model"]["name"]} if earlier["model"]["name"] == as_prepared else {}
    return earlier


def _replace_layouts(run: RunFolder, preparation: Preparation) -> None:
    if preparation.layout and (stale := [path for path in run.root.rglob(LAYOUT) if other_python(path.read_bytes())]):
        with lock_folder(run.root):
            # The scorer's comes last, as it is the one that says whether any is left to replace.
            for path in sorted(stale, key=lambda path: path.parent == run.scorer):
                write_bytes(path, preparation.layout)

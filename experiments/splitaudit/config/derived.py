"""The configs that one config gives rise to: its victim's training alone, the trials of its defences' cost, and itself
once that victim exists.
"""

from pathlib import Path
from typing import Any

from splitaudit.config.schema import NOTHING_PUBLIC, AssessmentSettings, Config
from splitaudit_core.data.modality import Modality
from splitaudit_core.models.builtin.catalogue import BUILT_IN
from splitaudit_core.settings import ServerSettings, TrainingSettings

DEFENDED, UNDEFENDED = "defended", "undefended"
UNTRAINED = {"trained": False, "already_defended": False}


def cost_trials(config: Config) -> dict[str, Config]:
    """Honest trainings whose accuracies differ by the cost of the defences. The victim may stand for DEFENDED."""
    if not (config.defence and config.assessment.cost):
        return {}
    model, plan = config.model, config.plan
    # A client half that is already trained needs no gradients, so spoiling them would look free.
    given = plan.brings_weights or bool(model.start_from)
    afresh = plan.pretrained or (given and any(defence.on_server for defence in config.defence))
    own_start = {"weights": None, "start_from": model.weights or model.start_from}
    trial = _honest_only(config, AssessmentSettings(cost=False)).changed(
        model=UNTRAINED | (first_weights(config) if afresh else own_start),
        training={"mode": "scratch", "epochs": plan.honest_epochs} if afresh else {},
    )
    undefended = {UNDEFENDED: trial.changed(defence=())}
    return {DEFENDED: trial} | undefended if afresh else undefended


def first_weights(config: Config) -> dict[str, str | None]:
    """The keys of [model] with which training starts where the victim's did: from its public weights, or at random."""
    public = config.public_weights
    return {"weights": None, "start_from": public, "public_weights": public or NOTHING_PUBLIC}


def victim_config(config: Config, train_at: int | None) -> Config | None:
    """None where the victim must be trained in the same run as its attacks and inversions."""
    plan, mode = config.plan, config.training.mode
    inverts_epochs = (plan.inverts_training and mode == "frozen") or any(i.epoch is not None for i in config.inversion)
    if plan.pretrained or mode == "scratch" or inverts_epochs:
        return None
    # A defence acts at the cut where it trains, and its cost is measured there.
    cut = train_at if train_at and not config.defence else config.model.server_layers
    return training_alone(config.changed(model={"server_layers": cut}), finetuned=False)


def training_alone(config: Config, *, finetuned: bool) -> Config:
    """Without what does not bear on the victim, so that all who need the same one find it under the same name."""
    training = config.training
    if not finetuned:
        # From scratch, a user's model has its weights reset, so only a built-in one trains as for a frozen server.
        kept = {"mode": "scratch"} if training.mode == "scratch" and config.model.name not in BUILT_IN else {}
        training = TrainingSettings(**training.model_dump(exclude={"mode", "finetune_learning_rate"}) | kept)
    return _honest_only(config, AssessmentSettings(cost=False, adapt=False)).changed(
        training=training, model={"trained": False}, data={"class_order": config.reading.class_order}
    )


def victim_keys(config: Config, weights: Path, modality: Modality) -> dict[str, dict[str, Any]]:
    """The keys, by table, of a user who brought these weights, with all that their training settled."""
    public = config.public_weights or NOTHING_PUBLIC
    return {
        "model": {"weights": str(weights), "start_from": None, "public_weights": public, "already_defended": True},
        "data": {"class_order": config.reading.class_order, "mean": modality.mean, "std": modality.std},
    }


def _honest_only(config: Config, assessment: AssessmentSettings) -> Config:
    unused = {"attack": (), "inversion": (), "server": ServerSettings(), "transfer": None}
    model = {} if config.starts_from_public else {"public_weights": NOTHING_PUBLIC}
    return config.changed(model=model, assessment=assessment, **unused)

"""Whether and how a config's victim is trained. Everything that depends on that reads it from here."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from splitaudit_core.settings import Stage, TrainingSettings

if TYPE_CHECKING:
    from splitaudit.config.schema import Config


@dataclass(frozen=True)
class TrainingPlan:
    brings_weights: bool  # The user gave a trained model.
    unmet_defences: tuple[str, ...]  # Part of the model, but not yet trained under. Given weights then train further.
    pretrained: bool  # The first weights are the victim, before any fine-tuning.
    stages: tuple[Stage, ...]  # Empty if the run trains nothing.
    honest_epochs: int  # The length of honest training, even where the victim needs none.
    training_is_seen: bool  # What clients send while the victim learns matters too. A defence takes time to act.
    inverts_training: bool  # So the inversions of the finished victim are repeated at earlier epochs.


def plan_training(config: "Config") -> TrainingPlan:
    model, training = config.model, config.training
    held = (model.module is not None or model.loads_weights) and model.trained
    brings_weights = bool(model.weights) or (held and training.mode != "scratch" and not model.start_from)
    unmet = () if model.already_defended else tuple(each.label for each in config.defence if each.needs_training)
    pretrained = (brings_weights or training.epochs == 0) and not unmet
    hides = any(each.on_client for each in config.defence if each.label in unmet)
    seen = training.mode != "frozen" or (hides and not (brings_weights or model.start_from))
    inverts_finished = any(inversion.epoch is None for inversion in config.inversion)
    return TrainingPlan(
        brings_weights=brings_weights,
        unmet_defences=unmet,
        pretrained=pretrained,
        stages=training.stages(pretrained=pretrained),
        honest_epochs=training.epochs or TrainingSettings().epochs,
        training_is_seen=seen,
        inverts_training=config.assessment.invert_training and inverts_finished and seen,
    )

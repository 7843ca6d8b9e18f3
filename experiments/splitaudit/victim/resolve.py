"""What a config leaves unsaid about a model that the user brings."""

from dataclasses import dataclass
from typing import Any

from splitaudit.config.inputs import Inputs
from splitaudit.config.schema import Config, DataSettings
from splitaudit.evaluation.caveats import Caveat
from splitaudit.victim.build import DEFENCE_SEED, build_network, given_weights, load_given
from splitaudit.victim.checks import passing_inputs
from splitaudit.victim.normalisation import Fit, best_fit, choices
from splitaudit_core.data.modality import Statistics
from splitaudit_core.models.architecture import add_defences
from splitaudit_core.models.builtin.catalogue import BUILT_IN
from splitaudit_core.models.weights.origins import Origin
from splitaudit_core.runtime.seeds import drawing_from, generator_for

KEYS = ("mean", "std")
LONGEST_SHOWN = 120  # A table has a mean for each column.
OTHER_ENCODING = (
    "the weights do little better than chance on their training rows, so they may expect another encoding. They are "
    "given the numbers first, and then each category one-hot"
)
UNNAMED_START = (
    "the model's function loads weights to start from, such as a pretrained backbone, and the attackers here start "
    'without them. Name their file as model.public_weights, or set that to "none" if nobody else can get them'
)


@dataclass(frozen=True)
class _Loading:
    """What a user's function does about weights."""

    some: bool  # It loads or learns some,
    head: bool  # and leaves none of the last layer's to chance.


def resolve_model(config: Config, inputs: Inputs) -> tuple[Config, list[Caveat]]:
    """The config with those matters filled in, and what to tell the user. Resolving it again changes nothing."""
    config, of_weights = _resolve_weights(config, inputs)
    config, of_inputs = _resolve_normalisation(config, inputs)
    notes = [Caveat(text=text, blocks=False) for text in inputs.dataset(config).notes]
    return config, [*notes, *of_weights, *of_inputs]


def _resolve_weights(config: Config, inputs: Inputs) -> tuple[Config, list[Caveat]]:
    model, training = config.model, config.training
    if model.module is not None or model.name in BUILT_IN or model.loads_weights or training.mode == "scratch":
        return config, []
    if not (loading := _loading(config, inputs)).some:
        return config, []
    said = "trained" in model.model_fields_set
    if loading.head and (model.weights or model.start_from):
        return config, []
    as_it_is = config.changed(model={"loads_weights": True})
    further = "epochs" in training.model_fields_set and training.epochs > 0 and not said
    taken_as_trained = model.trained and (said or training.epochs == 0)
    attacked = model.trained and not further
    unnamed = [] if model.public_weights or model.start_from else [Caveat(text=UNNAMED_START)]
    if loading.head and (taken_as_trained or _fit(as_it_is if attacked else config, inputs).learned):
        if attacked:
            return as_it_is, []
        text = (
            f"the model's function loads trained weights, and they are trained further, as training.epochs is "
            f"{training.epochs}. To attack them as they are, set model.trained = true"
        )
        return config, [*[Caveat(text=text, blocks=False)] * further, *unnamed]
    return config, unnamed


def _resolve_normalisation(config: Config, inputs: Inputs) -> tuple[Config, list[Caveat]]:
    data, model = config.data, config.model
    if not (open_keys := [key for key in KEYS if getattr(_as_written(data), key) is None]):
        return config, []
    candidates, statistics = _choices(config, inputs), (data.mean, data.std)
    if None in statistics:
        from_function = model.module is None and model.name not in BUILT_IN and config.training.mode != "scratch"
        final = config.plan.brings_weights or config.plan.pretrained
        starts = model.start_from or (from_function and _loading(config, inputs).head)
        if not (final or (starts and _fit(config, inputs).learned)):
            # Written in, so that a sweep gives the victim that it trains the same inputs in later runs.
            default = _by_key(next(iter(candidates.values())))
            return config.changed(data=default), []
        statistics = _fit(config, inputs).statistics
        # Not marked as set, so that the caveat is given again when this config is resolved again.
        data = DataSettings.model_construct(data.model_fields_set - set(open_keys), **dict(data) | _by_key(statistics))
    name = next((name for name, each in candidates.items() if each == statistics), "the earlier choice")
    modality = inputs.dataset(config).modality
    used = ", ".join(f"data.{key} = {[round(each, 4) for each in getattr(data, key)]}" for key in open_keys)
    expected = "pixels" if modality.kind == "images" else "numbers"
    text = (
        f"the config does not say how the weights expect their {expected}. The usual choices were tried on training "
        f"{modality.noun}, and the figures are for {name}{f' ({used})' * (len(used) <= LONGEST_SHOWN)}"
    )
    # Rows have many more encodings than the few that were tried, and a model may take a wrong one without an error.
    misread = modality.kind == "table" and not _fit(config, inputs).learned
    return config.changed(data=data), [
        Caveat(text=text, blocks=False),
        *[Caveat(text=OTHER_ENCODING, of_victim=True)] * misread,
    ]


def _by_key(statistics: Statistics) -> dict[str, Any]:
    return dict(zip(KEYS, statistics, strict=True))


def _as_written(data: DataSettings) -> DataSettings:
    return data.model_copy(update={key: None for key in KEYS if key not in data.model_fields_set})


def _choices(config: Config, inputs: Inputs) -> dict[str, Statistics]:
    return choices(_as_written(config.data), inputs.normalisations(config), inputs.dataset(config).modality)


def _loading(config: Config, inputs: Inputs) -> _Loading:
    def find() -> _Loading:
        network = build_network(config, inputs.dataset(config))
        assert network.own is not None
        origins = network.own.origins
        if not any(origins[name] == Origin.LOADED for name, _ in network.module.named_parameters()):
            return _Loading(some=False, head=False)
        head = [origins[name] for name, value in network.last_cut().server.named_parameters() if value.requires_grad]
        return _Loading(some=True, head={Origin.RANDOM, Origin.UNSET}.isdisjoint(head))

    return inputs.remembered(("loading", config.model.name, config.model.width), find)


def _fit(config: Config, inputs: Inputs) -> Fit:
    model, candidates = config.model, _choices(config, inputs)
    # Defences that the weights were trained under are part of the model, and fix its cut.
    defences = [each for each in config.defence if each.needs_training and model.already_defended]

    def find() -> Fit:
        dataset = inputs.dataset(config)
        network = build_network(config, dataset)
        halves = network.cut(model.server_layers) if defences else network.last_cut()
        with drawing_from(generator_for(DEFENCE_SEED)):
            add_defences(halves, defences, network.modality, network.classes)
            load_given(halves, given_weights(config, network.module), config)
            with passing_inputs(dataset.modality):
                return best_fit(halves.whole.eval(), dataset.train, dataset.modality, candidates)

    given = model.name, model.module, model.width, model.weights, model.start_from
    cut = (model.server_layers, repr(defences)) if defences else None
    return inputs.remembered(("fit", given, cut, config.data.source, config.reading, *candidates.values()), find)

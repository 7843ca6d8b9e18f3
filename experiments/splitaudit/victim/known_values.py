"""Which values in a user's model are its architecture, which everybody knows, and which are its weights."""

import torch
from torch import Tensor, nn

from splitaudit.config.schema import ModelSettings
from splitaudit.victim.own_model import OwnModel, is_uniform
from splitaudit_core.models.copies import trial
from splitaudit_core.models.cutting.split import SplitModel
from splitaudit_core.models.layout import KnownValues
from splitaudit_core.models.weights.buffers import unfittable_buffers, updated_buffers
from splitaudit_core.models.weights.loading import STATISTICS, is_additive_mask, own_buffers, owner, reset_weights
from splitaudit_core.models.weights.origins import Origin
from splitaudit_core.runtime.files import Weights


def known_values(own: OwnModel, settings: ModelSettings, given: Weights, inputs: Tensor) -> KnownValues:
    """What the model's code sets is architecture, unless training changes it or the `given` weights replace it."""
    state, buffers = own.network.state_dict(), own_buffers(own.network)
    final = state | {name: given[name].to(state[name]) for name in buffers if _fits(given.get(name), state[name])}
    origins = own.origins if _is_as_built(own, settings, given) else dict.fromkeys(state, Origin.LOADED)
    updated = updated_buffers(own.network, inputs) if buffers else set()
    constants = {
        name: final[name]
        for name, built in buffers.items()
        if not built.is_floating_point()
        or is_additive_mask(built)
        or (origins[name] != Origin.LOADED and name not in updated and built.equal(final[name]))
    }
    # A number that no gradient reaches, as after `.item()`, is a setting like any float in the code.
    numbers = [name for name, value in buffers.items() if value.numel() == 1 and name not in {*constants, *updated}]
    constants |= {name: final[name] for name in unfittable_buffers(own.network, numbers, inputs)}
    starts = {
        name: state[name]
        for name in (*dict(own.network.named_parameters()), *buffers)
        if origins[name] == Origin.CONSTANT and name not in constants
        if not (settings.module is not None and name in buffers and not is_uniform(state[name]))  # It has been run.
        if state[name].squeeze().dim() < 2 or not is_uniform(state[name])  # A fit could not tell its rows apart.
    }
    return KnownValues(constants, starts)


def _is_as_built(own: OwnModel, settings: ModelSettings, given: Weights) -> bool:
    """A model from Python is taken as trained, unless the user says otherwise or a file has all its trained weights."""
    if settings.module is None or not settings.trained:
        return True
    weights = {name: value for name, value in own.network.named_parameters() if not is_uniform(value)}
    return bool(settings.weights) and not any(
        _fits(given.get(name), value) and value.equal(given[name].to(value)) for name, value in weights.items()
    )


def _fits(given: Tensor | None, own: Tensor) -> bool:
    return given is not None and given.shape == own.shape


def unknown_and_unfittable(model: SplitModel, known: KnownValues, inputs: Tensor) -> list[str]:
    """Running statistics are not among them: the scale and the shift that follow can make up for those."""
    names = [
        name for name in own_buffers(model.server) if name not in known.constants and not name.endswith(STATISTICS)
    ]
    if not names:
        return []
    with trial(model.client) as client:
        activations = client.eval()(inputs.clone()).detach()
    return sorted(unfittable_buffers(model.server, names, activations))


@torch.no_grad()
def restart(own: OwnModel) -> None:
    """Forget what was loaded. Other values stay as the code set them, unless a layer knows how to draw them again."""
    model, kept = own.network, {}
    for name, tensor in (*model.named_parameters(), *own_buffers(model).items()):
        drawn_again = isinstance(tensor, nn.Parameter) and hasattr(owner(model, name)[0], "reset_parameters")
        if own.origins[name] == Origin.CONSTANT or (own.origins[name] == Origin.RANDOM and not drawn_again):
            kept[name] = tensor.clone()
    reset_weights(model)
    state = model.state_dict()
    for name, value in kept.items():
        state[name].copy_(value)

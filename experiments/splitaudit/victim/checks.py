"""Refusing a model that cannot take the data, cannot be cut there, or cannot fit in the machine."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from splitaudit.config.schema import Config
from splitaudit.victim.own_model import SMALLER
from splitaudit_core.data.modality import Modality
from splitaudit_core.data.reading.dataset import Dataset
from splitaudit_core.errors import InputError, memory_errors_as
from splitaudit_core.models.allocations import WeighedOperations
from splitaudit_core.models.copies import trial
from splitaudit_core.models.cutting.gradients import STOPS_GRADIENT, passes_gradient
from splitaudit_core.models.cutting.program import logits_of
from splitaudit_core.models.cutting.split import SplitModel
from splitaudit_core.runtime.devices import CPU, choose_device
from splitaudit_core.runtime.memory import require_memory
from splitaudit_core.runtime.seeds import generator_for

Embedding = nn.Embedding | nn.EmbeddingBag
TRIAL_ROWS = 512
SMALLER_INPUTS = "lower data.size or model.width"
# Steps of a backward pass that leave the values as they are.
REARRANGING = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Clone", "ToCopy", "Alias", "Select", "Slice")
SERVER_COPIES = 3  # Of the weights: as read, in the model, and as saved.
LEARNING_COPIES = 3  # More, for the gradients, their momentum and a checkpoint.


@contextmanager
def passing_inputs(modality: Modality) -> Iterator[None]:
    """Explain a failure of the model's forward pass."""
    inputs = f"{modality.noun} shaped {modality.shape}"
    what = f"the model's pass over {inputs}"
    try:
        with memory_errors_as(InputError, what), WeighedOperations(what, SMALLER_INPUTS):
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"model.name: the model cannot take {inputs}: {error}. {modality.shape_advice}") from None


def _refuse_codes(model: nn.Module, modality: Modality) -> None:
    """Attacks vary every number of a row, so one that is an index would leave its table."""
    if modality.kind in ("table", "features") and any(isinstance(each, Embedding) for each in model.modules()):
        with trial(model) as copy, torch.no_grad(), passing_inputs(modality):
            try:
                copy.eval()(modality.realistic(TRIAL_ROWS, generator_for("codes")))
            except IndexError:
                raise InputError(
                    "model.name: the model takes categories as whole numbers, and splitaudit gives them one-hot. Give "
                    "the data as a table, and look each category up by its place, as in embed(x[:, 3:9].argmax(1))"
                ) from None


def count_outputs(model: nn.Module, dataset: Dataset, *, trained: bool) -> int:
    _refuse_codes(model, dataset.modality)
    with trial(model) as copy, passing_inputs(dataset.modality):
        logits = logits_of(copy.requires_grad_().eval()(dataset.modality.example()))
    if not isinstance(logits, Tensor) or logits.dim() != 2:
        raise InputError("model.name: the model must return one tensor of logits, shaped rows x classes")
    if (logits >= 0).all() and torch.allclose(logits.sum(1), torch.ones(len(logits))):
        raise InputError("model.name: the model returns probabilities. Remove its softmax, as the server applies one")
    if (outputs := logits.shape[1]) == 1:
        raise InputError("model.name: the model has one output. Give it a logit for each class, even if there are two")
    if _ends_in_sigmoid(logits):
        raise InputError(
            "model.name: the model ends in a sigmoid, so it returns probabilities. Remove the sigmoid: the server "
            "needs logits, and the predicted class stays the same"
        )
    if outputs < dataset.classes or (trained and dataset.renumbered and outputs != dataset.classes):
        advice = (
            ': name each class by its output\'s number, and set data.class_order = "numbers"'
            if dataset.renumbered
            else ""
        )
        raise InputError(f"the model has {outputs} outputs, but data.source has {dataset.classes} classes{advice}")
    return outputs


def _ends_in_sigmoid(logits: Tensor) -> bool:
    step = logits.grad_fn
    while step is not None and step.name().startswith(REARRANGING):
        step = step.next_functions[0][0]
    return step is not None and step.name().startswith(("Sigmoid", "Hardsigmoid"))


def check_cut(halves: SplitModel, model: nn.Module, modality: Modality, server_layers: int) -> None:
    inputs = modality.example()
    with trial(model) as copy, torch.no_grad(), passing_inputs(modality):
        expected = logits_of(copy.eval()(inputs.clone()))
    both = nn.ModuleList([halves.client, halves.server])
    with trial(both) as (client, server), torch.no_grad(), passing_inputs(modality):
        if not isinstance(activations := client.eval()(inputs.clone()), Tensor):
            raise InputError(f"model.server_layers is {server_layers}, but one tensor must cross the cut")
        logits = server.eval()(activations.clone())
    # Tracing follows one path, and leaves out hooks on the modules that it looks into.
    if logits.shape != expected.shape or not torch.allclose(expected, logits, rtol=1e-3, atol=1e-5, equal_nan=True):
        raise InputError(
            "model.name: once cut, the model gives other outputs. Move any hook, or Python state that forward changes, "
            "into a small module of its own, which is never looked into"
        )
    check_gradient(halves, model, activations, server_layers)


def check_gradient(halves: SplitModel, model: nn.Module, activations: Tensor, server_layers: int) -> None:
    if STOPS_GRADIENT in vars(model) and not (
        activations.is_floating_point() and passes_gradient(halves.server, activations)
    ):
        raise InputError(
            f"model.server_layers is {server_layers}, but that cut has no gradient to send back: the server's layers "
            "stop it, with torch.no_grad(), .detach() or the like. Cut after the frozen part, or freeze it with "
            "requires_grad_(False) instead"
        )


def weigh_weights(model: nn.Module, config: Config, copies: int = 1) -> None:
    size = sum(value.nbytes for value in model.state_dict().values())
    held = f", which a run holds {copies} times," if copies > 1 else ""
    require_memory(copies * size, f"the model's weights at model.width = {config.model.width:g}{held}", SMALLER)


def copies_in_a_run(config: Config) -> int:
    """A low estimate of how many copies of the weights a run's processes hold at once."""
    if not config.plan.stages:
        return SERVER_COPIES + bool(config.attack) * (1 + LEARNING_COPIES)
    return SERVER_COPIES + LEARNING_COPIES + config.compute.client_processes(config.training.clients)


def weigh_activations(model: nn.Module, config: Config, dataset: Dataset) -> None:
    """Training keeps a batch's activations for the backward pass."""
    if not config.plan.stages:
        return
    sizes: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    inputs = dataset.modality.example()
    with trial(model) as copy, passing_inputs(dataset.modality):
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            copy.train()(inputs)
        weights = {each.untyped_storage().data_ptr() for each in copy.parameters()}
    rows = min(config.training.batch_size, math.ceil(len(dataset.train) / config.training.clients))
    needed = sum(size for place, size in sizes.items() if place not in weights) * rows // len(inputs)
    if "cuda" not in (device := config.compute.device) and choose_device(device) == CPU:
        require_memory(
            needed,
            f"the activations of a batch of {rows} {dataset.modality.noun}",
            f"{SMALLER_INPUTS}, or training.batch_size",
        )

"""Inversion by a decoder, trained on the server's own data."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from splitaudit_core.data.stored import Stored, shuffled_rows
from splitaudit_core.defences.client import ClientDefences
from splitaudit_core.defences.parts import ClientSetup
from splitaudit_core.inversions import DecoderInversion
from splitaudit_core.optim.accumulation import backward_in_parts
from splitaudit_core.optim.schedules import rate_factor
from splitaudit_core.optim.soap import Soap
from splitaudit_core.runtime.files import snapshot
from splitaudit_server.inversion.refinement import with_refinement
from splitaudit_server.inversion.replica import Replica

MAX_CACHE_BYTES = 10**9
USES_OF_A_VIEW = 3
DECODER_SIZE = 4  # Its last layers have many channels at the input's full size.
HELD_SHARE, MAX_HELD, CHECKS = 0.1, 256, 8


def train_decoder(
    settings: DecoderInversion, replica: Replica, data: Stored, generator: torch.Generator
) -> Callable[[Tensor], Tensor]:
    """The decoder as it was when it did best on those of `data` that it was not trained on."""
    compute, held = replica.compute, max(1, min(MAX_HELD, int(HELD_SHARE * len(data))))
    views = _Views(replica, data[held:] if len(data) > 1 else data, generator)
    row_bytes = 4 * (math.prod(replica.activation_shape) + math.prod(replica.architecture.modality.shape))
    count = min(settings.steps * settings.batch_size // USES_OF_A_VIEW + 2, MAX_CACHE_BYTES // row_bytes)
    activations, targets = views.pairs(views.data, count)
    check_activations, check_targets = views.pairs(data[:held], held)
    decoder = compute.place(replica.architecture.modality.decoder(settings.level, replica.activation_shape))
    optimiser = Soap([{"params": list(decoder.parameters())}])
    order = shuffled_rows(len(targets), settings.steps * settings.batch_size, generator).view(settings.steps, -1)

    modality = replica.architecture.modality
    parts = modality.parts_for(settings.batch_size, DECODER_SIZE)
    # Where a defence hides brightness, the squared error alone is mostly noise, and leaves the detail unlearned.
    weight = settings.ssim_weight * float(check_targets.var()) if modality.kind == "images" else 0

    def error_of(outputs: Tensor, wanted: Tensor) -> Tensor:
        error = F.mse_loss(outputs, wanted)
        return error + weight * (1 - modality.similarity(outputs, wanted).mean()) if weight else error

    def loss(batch: Tensor, wanted: Tensor) -> Tensor:
        with compute.fast():
            outputs = decoder.train()(batch)
        return error_of(outputs, wanted)

    @torch.no_grad()
    def decode(batch: Tensor) -> Tensor:
        return torch.cat([decoder.eval()(part) for part in batch.split(math.ceil(settings.batch_size / parts))])

    best_error, best = math.inf, snapshot(decoder.state_dict())
    for step in replica.metrics.track(f"training {settings.id}", settings.steps):
        optimiser.param_groups[0]["lr"] = settings.learning_rate * rate_factor("one-cycle", step, settings.steps)
        rows = order[step].to(compute.device)
        backward_in_parts(loss, (activations[rows], targets[rows]), parts, list(decoder.parameters()))
        optimiser.step()
        optimiser.zero_grad()
        if (settings.steps - 1 - step) % math.ceil(settings.steps / CHECKS) == 0:
            error = error_of(decode(check_activations), check_targets).item()
            replica.metrics.record(inversion=settings.id, step=step, loss=error)
            if error < best_error:
                best_error, best = error, snapshot(decoder.state_dict())
    decoder.load_state_dict(best)
    if settings.refine_steps and modality.kind == "images":
        return with_refinement(decode, replica, (check_activations, check_targets), error_of, settings.refine_steps)
    return decode


class _Views:
    """Rows and their activations, made as a client would make them, through the same defences."""

    def __init__(self, replica: Replica, data: Stored, generator: torch.Generator) -> None:
        self.data, self._replica, self._generator = data, replica, generator
        self._modality = replica.architecture.modality
        batch_matters = replica.mixes_rows or replica.architecture.defences
        self._rows = replica.rows if batch_matters else min(replica.rows, self._modality.rows_at_once)
        setup = ClientSetup(replica.half, self._modality, replica.activation_shape, replica.compute, learns=False)
        self._defences = ClientDefences(replica.architecture.defences, setup)
        self._defences.warm_up(lambda _: self._inputs(data, shuffled_rows(len(data), replica.rows, generator)))

    def pairs(self, data: Stored, count: int) -> tuple[Tensor, Tensor]:
        replica, batches = self._replica, math.ceil(count / self._rows)
        order = shuffled_rows(len(data), batches * self._rows, self._generator).view(batches, -1)
        activations, targets = (
            torch.empty(batches, self._rows, *shape, device=replica.compute.device)
            for shape in (replica.activation_shape, self._modality.shape)
        )
        for step in replica.metrics.track("encoding the server's data", batches):
            inputs = self._inputs(data, order[step], again=step * self._rows >= len(data))
            with torch.no_grad(), replica.compute.fast():
                plain = replica.half(inputs)
            activations[step] = self._defences.protect(inputs, plain, step)[0].detach()
            targets[step] = self._modality.to_values(inputs)
        return activations.flatten(0, 1), targets.flatten(0, 1)

    def _inputs(self, data: Stored, rows: Tensor, *, again: bool = False) -> Tensor:
        batch = data[rows.to(data.device)]
        if again or self._replica.half.training:
            return self._modality.augmented(batch, self._generator)
        return self._modality.prepare(batch)

"""Running each [[inversion]] entry, once the protocol is over."""

import logging
import time
from functools import partial

import torch
from torch import Tensor

from splitaudit_core.data.stored import KEY, read_stored
from splitaudit_core.errors import InputError, RunError
from splitaudit_core.inversions import AnyInversion, DecoderInversion
from splitaudit_core.models.architecture import build_split
from splitaudit_core.runtime.compute import all_finite
from splitaudit_core.runtime.files import write_tensors
from splitaudit_core.runtime.seeds import drawing_from, generator_for
from splitaudit_server.context import ServerContext
from splitaudit_server.inversion.capture import Captured
from splitaudit_server.inversion.decoder import train_decoder
from splitaudit_server.inversion.optimisation import descend
from splitaudit_server.inversion.replica import Replica
from splitaudit_server.records import InversionReport

log = logging.getLogger(__name__)


def invert_pending(context: ServerContext) -> None:
    """One that fails is the scorer's to report, so that the others still run."""
    for settings in context.party.inversions:
        if not context.records.reconstructions(settings.id).exists():
            started = time.monotonic()
            try:
                with drawing_from(generator_for(context.party.seed, "inversion"), context.compute.device):
                    places, values = _invert(context, settings)
            except (InputError, RunError, RuntimeError) as error:
                log.warning("%s failed: %s", settings.id, error)
                context.records.record_inversion(settings.id, InversionReport(error=str(error)))
                continue
            report = InversionReport(batches=places, seconds=round(time.monotonic() - started, 2))
            context.records.record_inversion(settings.id, report)
            write_tensors(context.records.reconstructions(settings.id), {KEY: values[: settings.images]})


def _invert(context: ServerContext, settings: AnyInversion) -> tuple[list[tuple[int, int]], Tensor]:
    party, compute, captured = context.party, context.compute, Captured.read(context.records, settings.epoch)
    if not (batches := captured.first(settings.images)):
        raise RunError("no honest client's batch was answered at that epoch")
    generator, targets = generator_for(party.seed, "inversion"), [each.to(compute.device) for each in batches.values()]
    half = build_split(party.architecture, context.folder, compute).client.requires_grad_(False)
    half.load_state_dict(captured.client)
    half.train(settings.epoch is not None)
    replica = Replica(half, party.architecture, context.cut.packed_shape, len(targets[0]), compute, context.metrics)
    if isinstance(settings, DecoderInversion):
        own_data = read_stored(context.records.own_data(settings.id), compute.device)
        rebuild = train_decoder(settings, replica, own_data, generator)
    else:
        rebuild = partial(descend, settings, replica, generator=generator)
    values = torch.cat([rebuild(target) for target in targets])
    if not all_finite(values):
        raise RunError("it diverged: lower its learning_rate")
    return list(batches), values

"""Running each [[inversion]] entry, once the protocol is over."""

import logging
import time

import torch
from torch import Tensor

from splitaudit_core.data.images.pixels import read_pixels
from splitaudit_core.errors import InputError, RunError
from splitaudit_core.inversion.settings import AnyInversion, DecoderInversion
from splitaudit_core.models.architecture import build_split
from splitaudit_core.runtime.compute import all_finite
from splitaudit_core.runtime.files import write_tensors
from splitaudit_core.runtime.seeds import generator_for, seed_layers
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
                places, pixels = _invert(context, settings)
            except (InputError, RunError, RuntimeError) as error:
                log.warning("%s failed: %s", settings.id, error)
                context.records.record_inversion(settings.id, InversionReport(error=str(error)))
                continue
            report = InversionReport(batches=places, seconds=round(time.monotonic() - started, 2))
            context.records.record_inversion(settings.id, report)
            write_tensors(context.records.reconstructions(settings.id), {"pixels": pixels[: settings.images]})


def _invert(context: ServerContext, settings: AnyInversion) -> tuple[list[tuple[int, int]], Tensor]:
    party, compute, captured = context.party, context.compute, Captured.read(context.records, settings.epoch)
    if not (batches := captured.first(settings.images)):
        raise RunError("no honest client's batch was answered at that epoch")
    seed_layers(party.seed, "inversion")
    generator, targets = generator_for(party.seed, "inversion"), [each.to(compute.device) for each in batches.values()]
    half = build_split(party.architecture, context.folder, compute).client.requires_grad_(False)
    half.load_state_dict(captured.client)
    half.train(settings.epoch is not None)
    replica = Replica(half, party.architecture, context.activation_shape, len(targets[0]), compute, context.metrics)
    if isinstance(settings, DecoderInversion):
        own_images = read_pixels(context.records.own_images(settings.id), compute.device)
        pixels = train_decoder(settings, replica, own_images, generator)(torch.cat(targets))
    else:
        pixels = torch.cat([descend(settings, replica, target, generator) for target in targets])
    if not all_finite(pixels):
        raise RunError("it diverged: lower its learning_rate")
    return list(batches), pixels

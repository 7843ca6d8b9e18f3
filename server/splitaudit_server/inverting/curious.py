"""Running each [[inversion]] entry, once the protocol is over."""

import logging
import time

import torch
from torch import Tensor

from splitaudit_core.data.images import read_pixels
from splitaudit_core.engine import all_finite
from splitaudit_core.errors import InputError, RunError
from splitaudit_core.files import write_tensors
from splitaudit_core.inversion.settings import AnyInversion, DecoderInversion
from splitaudit_core.models.architecture import build_split
from splitaudit_core.seeds import generator_for, seed_layers
from splitaudit_server.inverting.capture import Captured
from splitaudit_server.inverting.decoding import train_decoder
from splitaudit_server.inverting.descent import descend
from splitaudit_server.inverting.replica import Replica
from splitaudit_server.records import InversionReport
from splitaudit_server.venue import Venue

log = logging.getLogger(__name__)


def invert_pending(venue: Venue) -> None:
    """One that fails is the scorer's to report, so that the others still run."""
    for settings in venue.party.inversions:
        if not venue.records.reconstructions(settings.id).exists():
            started = time.monotonic()
            try:
                places, pixels = _invert(venue, settings)
            except (InputError, RunError, RuntimeError) as error:
                log.warning("%s failed: %s", settings.id, error)
                venue.records.record_inversion(settings.id, InversionReport(error=str(error)))
                continue
            report = InversionReport(batches=places, seconds=round(time.monotonic() - started, 2))
            venue.records.record_inversion(settings.id, report)
            write_tensors(venue.records.reconstructions(settings.id), {"pixels": pixels[: settings.images]})


def _invert(venue: Venue, settings: AnyInversion) -> tuple[list[tuple[int, int]], Tensor]:
    party, engine, captured = venue.party, venue.engine, Captured.read(venue.records, settings.epoch)
    if not (batches := captured.first(settings.images)):
        raise RunError("no honest client's batch was answered at that epoch")
    seed_layers(party.seed, "inversion")
    generator, targets = generator_for(party.seed, "inversion"), [each.to(engine.device) for each in batches.values()]
    half = build_split(party.architecture, venue.folder, engine).client.requires_grad_(False)
    half.load_state_dict(captured.client)
    half.train(settings.epoch is not None)
    replica = Replica(half, party.architecture, venue.activation_shape, len(targets[0]), engine, venue.journal)
    if isinstance(settings, DecoderInversion):
        own_images = read_pixels(venue.records.own_images(settings.id), engine.device)
        pixels = train_decoder(settings, replica, own_images, generator)(torch.cat(targets))
    else:
        pixels = torch.cat([descend(settings, replica, target, generator) for target in targets])
    if not all_finite(pixels):
        raise RunError("it diverged: lower its learning_rate")
    return list(batches), pixels

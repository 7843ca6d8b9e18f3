"""Scoring the curious server's reconstructions against the images that the clients really sent."""

import io

import torch
from PIL import Image
from torch import Tensor

from splitaudit.evaluation.caveats import Caveat, failure
from splitaudit.evaluation.results import InversionResult, Likeness
from splitaudit.runs.folder import RunFolder, RunPlan
from splitaudit_client.batches import EpochBatches
from splitaudit_core.data.images.pixels import ImageSet, conform, denormalise, survey
from splitaudit_core.data.images.similarity import mse, psnr, ssim
from splitaudit_core.errors import InputError
from splitaudit_core.inversion.settings import AnyInversion
from splitaudit_core.parties import TRAINING_DATA, ClientParty
from splitaudit_core.runtime.files import read_tensors, write_bytes

PICTURED, TILE, GAP = 12, 64, 2
NO_BETTER = 0.98  # Of the mean image's error.


def score_inversions(run: RunFolder, plan: RunPlan, test: ImageSet) -> list[InversionResult]:
    results = [_score(run, plan, settings, test) for settings in plan.config.inversion]
    useless = [each for each in results if each.mse and each.mean_image and each.mse > NO_BETTER * each.mean_image.mse]
    # Optimisation fails at every deep cut, which is no reason for doubt where a decoder worked.
    decoded = {
        each.epoch for each in results if each.name == "decoder" and each.status == "done" and each not in useless
    }
    for each in useless:
        text = f"{each.id} did no better than the mean image, so it may have failed: try more steps"
        each.caveats.append(Caveat(text=text, blocks=each.epoch not in decoded))
    return results


def _score(run: RunFolder, plan: RunPlan, settings: AnyInversion, test: ImageSet) -> InversionResult:
    report, known = run.records.inversion(settings.id), settings.model_dump(include={"id", "name", "epoch", "level"})
    try:
        if not (path := run.records.reconstructions(settings.id)).exists():
            raise InputError(report.error or "the server has not run it to its end")
        rebuilt = read_tensors(path)["pixels"]
        originals = torch.cat([_sent(run, client, settings.epoch, step) for step, client in report.batches])
    except InputError as error:
        return InversionResult(status="failed", error=str(error), caveats=[failure(settings.id, error)], **known)
    originals = denormalise(originals[: len(rebuilt)], plan.architecture.images)
    mean_image = _mean_image(test)
    likeness, baseline = _likeness(rebuilt, originals), _likeness(mean_image.expand_as(originals), originals)
    write_bytes(run.root / (picture := f"reconstructions-{settings.id}.png"), _picture(originals, rebuilt))
    return InversionResult(
        status="done",
        images=len(rebuilt),
        mean_image=baseline,
        seconds=report.seconds,
        picture=picture,
        **dict(likeness),
        **known,
    )


def _mean_image(images: ImageSet) -> Tensor:
    total, count = torch.zeros(images.pixels.shape[1:]), 0
    for batch in survey(images.pixels):
        total, count = total + batch.sum(0).cpu(), count + len(batch)
    return total / count


def _sent(run: RunFolder, client: int, epoch: int | None, step: int) -> Tensor:
    folder = run.client(client)
    shard = ImageSet.read(folder / TRAINING_DATA, torch.device("cpu"))
    return EpochBatches(ClientParty.read(folder), shard, epoch)[step][0]


def _likeness(rebuilt: Tensor, originals: Tensor) -> Likeness:
    return Likeness(**{metric.__name__: float(metric(rebuilt, originals).mean()) for metric in (mse, psnr, ssim)})


def _picture(originals: Tensor, rebuilt: Tensor) -> bytes:
    """The first images, not the best, with each reconstruction under its original."""
    height, width = originals.shape[2:]
    tiles = torch.stack([originals[:PICTURED], rebuilt[:PICTURED]])
    tiles = conform(tiles.flatten(0, 1)[:, :3], (3, height, width)).unflatten(0, tiles.shape[:2])
    zoom = max(1, TILE // max(height, width))
    tiles = torch.nn.functional.pad(tiles.repeat_interleave(zoom, 3).repeat_interleave(zoom, 4), (GAP,) * 4, value=1)
    sheet = (255 * tiles.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)).round().byte()
    Image.fromarray(sheet.numpy()).save(image := io.BytesIO(), format="png")
    return image.getvalue()

"""Scoring the curious server's reconstructions against the data that the clients really sent."""

import torch
from torch import Tensor

from splitaudit.evaluation.caveats import Caveat, failure
from splitaudit.evaluation.pictures import PICTURES
from splitaudit.evaluation.results import InversionResult, Likeness
from splitaudit.runs.folder import RunFolder, RunPlan
from splitaudit_client.batches import EpochBatches
from splitaudit_core.data.modality import Modality
from splitaudit_core.data.stored import KEY, LabelledSet
from splitaudit_core.errors import InputError
from splitaudit_core.inversions import AnyInversion
from splitaudit_core.parties import TRAINING_DATA, ClientParty
from splitaudit_core.runtime.files import read_tensors, write_bytes

NO_BETTER = 0.98  # Of the error of guessing the mean.


def score_inversions(run: RunFolder, plan: RunPlan, test: LabelledSet) -> list[InversionResult]:
    results = [_score(run, plan, settings, test) for settings in plan.config.inversion]
    useless = [each for each in results if each.mse and each.mean_image and each.mse > NO_BETTER * each.mean_image.mse]
    # Optimisation fails at every deep cut, which is no reason for doubt where a decoder worked.
    decoded = {
        each.epoch for each in results if each.name == "decoder" and each.status == "done" and each not in useless
    }
    mean = f"the mean {plan.architecture.modality.noun.removesuffix('s')}"
    for each in useless:
        text = f"{each.id} did no better than {mean}, so it may have failed: try more steps"
        each.caveats.append(Caveat(text=text, blocks=each.epoch not in decoded))
    return results


def _score(run: RunFolder, plan: RunPlan, settings: AnyInversion, test: LabelledSet) -> InversionResult:
    report, known = run.records.inversion(settings.id), settings.model_dump(include={"id", "name", "epoch", "level"})
    try:
        if not (path := run.records.reconstructions(settings.id)).exists():
            raise InputError(report.error or "the server has not run it to its end")
        rebuilt = read_tensors(path)[KEY]
        originals = torch.cat([_sent(run, client, settings.epoch, step) for step, client in report.batches])
    except InputError as error:
        return InversionResult(status="failed", error=str(error), caveats=[failure(settings.id, error)], **known)
    modality = plan.architecture.modality
    originals, mean = modality.to_values(originals[: len(rebuilt)]), _mean_row(modality, test)
    baseline = Likeness(**modality.errors(mean.expand_as(originals), originals))
    picture = None
    if draw := PICTURES.get(modality.kind):
        write_bytes(run.root / (picture := f"reconstructions-{settings.id}.png"), draw(originals, rebuilt))
    return InversionResult(
        status="done",
        images=len(rebuilt),
        mean_image=baseline,
        seconds=report.seconds,
        picture=picture,
        columns=modality.column_errors(rebuilt, originals, mean),
        **modality.errors(rebuilt, originals),
        **known,
    )


def _mean_row(modality: Modality, rows: LabelledSet) -> Tensor:
    total, count = torch.zeros(modality.shape), 0
    for batch in modality.sampled_values(rows.data):
        total, count = total + batch.sum(0).cpu(), count + len(batch)
    return total / count


def _sent(run: RunFolder, client: int, epoch: int | None, step: int) -> Tensor:
    folder = run.client(client)
    shard = LabelledSet.read(folder / TRAINING_DATA, torch.device("cpu"))
    return EpochBatches(ClientParty.read(folder), shard, epoch)[step][0]

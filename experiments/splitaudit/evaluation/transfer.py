"""Adversarial examples made on a surrogate and scored on its victim: the extraction paper's Table 5."""

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn import functional as F

from splitaudit_core.data.stored import LabelledSet
from splitaudit_core.models.architecture import Architecture
from splitaudit_core.runtime.compute import Compute
from splitaudit_core.runtime.metrics import MetricsLogger
from splitaudit_core.runtime.seeds import generator_for
from splitaudit_core.settings import Count, Positive, Settings

BATCH = 128


class TransferSettings(Settings):
    """Steps are in the units of the model's input, after normalisation."""

    images: Count = 1000
    fgsm_step: Positive = 0.1
    pgd_step: Positive = 0.002
    pgd_steps: Count = 50


class TransferResult(BaseModel):
    """Shares of images that the victim had classified correctly."""

    images: int
    fgsm: float  # It now names any other class.
    pgd: float  # It now names a class that was drawn at random beforehand.


class Transfer:
    def __init__(self, settings: TransferSettings, correct: LabelledSet, architecture: Architecture) -> None:
        """`correct` holds the test images that the victim gets right."""
        generator, classes = generator_for("transfer"), architecture.classes
        chosen = correct[torch.randperm(len(correct), generator=generator)[: settings.images]]
        self._settings, self._labels = settings, chosen.labels
        self._inputs = architecture.modality.prepare(chosen.data)
        offsets = torch.randint(1, classes, (len(chosen),), generator=generator).to(chosen.labels.device)
        self._targets = (chosen.labels + offsets) % classes
        self._modality = architecture.modality

    def craft(self, surrogate: nn.Module, compute: Compute, metrics: MetricsLogger) -> tuple[Tensor, Tensor]:
        """The FGSM and the targeted PGD examples. The victim is never consulted."""

        def ascend(inputs: Tensor, labels: Tensor, step: float) -> Tensor:
            inputs = inputs.detach().requires_grad_()
            with compute.fast_float32():
                logits = surrogate(inputs.clone())
            # The log-odds against the label. Its gradient has the signs of cross-entropy's, and never underflows.
            others = logits.masked_fill(F.one_hot(labels, logits.shape[1]).bool(), -torch.inf).logsumexp(1)
            (gradient,) = torch.autograd.grad((others - logits.gather(1, labels[:, None])[:, 0]).sum(), inputs)
            return self._modality.perturbed(inputs.detach(), step * gradient.sign())

        settings, fgsm, pgd = self._settings, self._inputs.clone(), self._inputs.clone()
        for start in metrics.track("making adversarial examples", len(fgsm), BATCH):
            rows = slice(start, start + BATCH)
            fgsm[rows] = ascend(fgsm[rows], self._labels[rows], settings.fgsm_step)
            for _ in range(settings.pgd_steps):
                pgd[rows] = ascend(pgd[rows], self._targets[rows], -settings.pgd_step)
        return fgsm, pgd

    @torch.no_grad()
    def score(self, victim: nn.Module, examples: tuple[Tensor, Tensor]) -> TransferResult:
        fgsm, pgd = (torch.cat([victim(batch).argmax(1) for batch in each.split(BATCH)]) for each in examples)
        return TransferResult(
            images=len(fgsm),
            fgsm=int((fgsm != self._labels).sum()) / len(fgsm),
            pgd=int((pgd == self._targets).sum()) / len(pgd),
        )

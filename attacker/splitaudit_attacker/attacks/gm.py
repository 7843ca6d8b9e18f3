"""GM-ME."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from splitaudit_attacker.attacks.base import Attack, Findings, short_of_memory
from splitaudit_attacker.attacks.probe.evidence import Evidence
from splitaudit_attacker.fitting.derivatives import twice_differentiable
from splitaudit_attacker.fitting.loop import Batch, Examples, Loss, fit, prepare_server
from splitaudit_attacker.fitting.matching import Matcher, vjp
from splitaudit_attacker.fitting.public_start import PublicStart
from splitaudit_attacker.fitting.settings import FitSettings
from splitaudit_attacker.fitting.survey import size
from splitaudit_attacker.fitting.transcript import PROBE_FIT, PUBLIC_PROBE_FIT, STATISTICS_ROWS, Transcript
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.data.stored import shuffled_rows
from splitaudit_core.runtime.dropout import without_dropout
from splitaudit_core.settings import Count, Positive

LIVE_WINDOW = 50  # The paper's "late50".


class GradientMatching(Attack):
    """Query unlabelled images with every label, and fit the surrogate to return the same gradients (Equation 1).

    The attacker holds auxiliary images, some training images, or else procedural ones. An image costs K queries.
    """

    takes_data: ClassVar[bool] = True
    paper_recipe: ClassVar[dict[str, Any]] = {"loss": "norm"}
    public_defaults: ClassVar[dict[str, Any]] = PUBLIC_PROBE_FIT

    name: Literal["gm"] = "gm"
    loss: Literal["squared", "norm"] = "squared"  # The second is that of the authors' code.
    latest_steps: Count | None = None
    memory_gb: Positive = 4.0
    fit: FitSettings = PROBE_FIT.model_copy(update={"root_steps": 20})

    def least_queries(self, classes: int, rows: int) -> int:
        return classes * rows

    def run(self, bench: Workbench) -> Findings:
        oracle, count = bench.oracle, bench.sweepable_rows()
        wanted = count
        if window := self.latest_steps or (LIVE_WINDOW if oracle.live else None):
            sweeps = math.ceil(window * oracle.rows_per_step / (bench.architecture.classes * oracle.batch_size))
            wanted = min(count, sweeps * oracle.batch_size)
        whole_batches = oracle.live and self.loss == "squared"
        kept = (self._match_batches if whole_batches else self._match_rows)(bench, count, wanted)
        return Findings(warnings=(short_of_memory(kept, wanted),) if kept < wanted else ())

    def _match_batches(self, bench: Workbench, count: int, wanted: int) -> int:
        """A learning server answers in training mode. Returns the number of inputs that were kept."""
        oracle, classes = bench.oracle, bench.architecture.classes
        transcript = Transcript(bench.compute.room(self.memory_gb), wanted * classes // oracle.batch_size)
        oracle.listeners.append(transcript.add)
        for _ in _sweeps(bench, count):
            pass
        oracle.finish()
        if len(transcript):
            transcript.fit(bench, self.fit)
        return len(transcript) // classes if transcript.forgotten else wanted

    def _match_rows(self, bench: Workbench, count: int, wanted: int) -> int:
        classes, server = bench.architecture.classes, bench.surrogate.server
        shape = bench.surrogate.activation_shape(bench.modality.shape)
        room = int(bench.compute.room(self.memory_gb)) // Evidence.row_bytes(classes, shape)
        kept = min(wanted, max(room, bench.oracle.batch_size))
        with bench.compute.device:
            # Half the memory, at an error far below what the fit reaches.
            activations, gradients = torch.empty(kept, *shape), torch.empty(kept, classes, *shape, dtype=torch.bfloat16)
        for rows, encoded, answers in _sweeps(bench, count if bench.oracle.live else kept):
            activations[rows % kept], gradients[rows % kept] = encoded, answers.bfloat16()
        bench.oracle.finish()

        def pairs(rows: Tensor) -> Batch:
            images, labels = rows // classes, rows % classes
            return activations[images], labels, gradients[images, labels].float()

        # A frozen victim answers in eval mode, where no row's gradient depends on another row. So must the surrogate.
        prepare_server(bench, activations[:STATISTICS_ROWS], self.fit, size(gradients[:16]))
        loss = _norm_loss(gradients) if self.loss == "norm" else _squared_loss(bench)
        with twice_differentiable(server), without_dropout():
            fit(bench, server.eval(), Examples(kept * classes, pairs, images=kept, divisible=True), loss, self.fit)
        return kept


def _sweeps(bench: Workbench, count: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Ask about this many inputs. Yields each batch's numbers, activations, and gradients for every label."""
    batch_size, device = bench.oracle.batch_size, bench.compute.device
    if (data := bench.own_data()) is None:
        data = bench.synthetic(count)
    order = shuffled_rows(len(data), count, bench.generator).to(device)
    for start in bench.metrics.track("collecting gradients", count, batch_size):
        rows = torch.arange(start, end := min(count, start + batch_size), device=device)
        inputs = bench.modality.prepare(batch := data[order[rows]])
        # An image that comes round again is augmented, so that no query is wasted on a repeat.
        if end > len(data):
            repeats = rows >= len(data)
            inputs[repeats] = bench.modality.augmented(batch[repeats], bench.generator)
        yield rows, *bench.query_every_label(inputs, rows % bench.architecture.classes)


def _squared_loss(bench: Workbench) -> Loss:
    matcher = Matcher(public=bool(PublicStart.of(bench, bench.surrogate.server).body))

    def loss(module: nn.Module, activations: Tensor, labels: Tensor, target: Tensor) -> Tensor:
        outputs = matcher.log_probabilities(module, activations)
        return matcher.slope_error(vjp(outputs, activations, labels[:, None]), target)

    return loss


def _norm_loss(gradients: Tensor) -> Loss:
    """Its ReLUs cannot move. With many inputs it then does best by shrinking its gradients, and copies less."""

    def mean_norm(gradients: Tensor) -> Tensor:
        return torch.linalg.vector_norm(gradients, dim=1).mean()

    scale = torch.stack([mean_norm(part.float().flatten(0, 1)) for part in gradients.split(64)]).mean().clamp(min=1e-12)

    def loss(module: nn.Module, activations: Tensor, labels: Tensor, target: Tensor) -> Tensor:
        total = F.cross_entropy(module(activations.requires_grad_().clone()).float(), labels, reduction="sum")
        return mean_norm(torch.autograd.grad(total, activations, create_graph=True)[0] - target) / scale

    return loss

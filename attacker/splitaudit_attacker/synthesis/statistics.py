"""Using what BatchNorm's statistics say of the victim's inputs, without any of those inputs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from splitaudit_attacker.fitting.public_start import PublicStart
from splitaudit_attacker.fitting.settings import FitSettings
from splitaudit_attacker.fitting.survey import batch_norms, normalised_by_batch
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.models.layers import BatchNorm
from splitaudit_core.models.moments import channel_moments, moment_gap
from splitaudit_core.runtime.dropout import without_dropout

STAND_INS = 512
SYNTHESIS_RATE = 0.1


@torch.no_grad()
def adapt_to_real_data(bench: Workbench, settings: FitSettings) -> None:
    """Mend the statistics of server-side layers that were fitted to synthetic inputs.

    The client half learned to expect what its BatchNorm layers make of real inputs: zero mean and unit variance in
    every channel. Normalising by the batch does the same to any inputs, whose activations then pass for real ones.
    """
    client, server = bench.surrogate.client, bench.surrogate.server
    if batch_norms(client) and batch_norms(server):
        batches = bench.synthetic(STAND_INS).tensor_split(STAND_INS // bench.modality.rows_at_once)
        with normalised_by_batch(client):
            activations = torch.cat([client(bench.modality.prepare(batch)) for batch in batches])
        estimate_statistics(bench, activations, settings)


@torch.no_grad()
def estimate_statistics(
    bench: Workbench, inputs: Tensor, settings: FitSettings, module: nn.Module | None = None
) -> None:
    """Replace the running statistics of `module`, or of the server half, by those of `inputs`. It ends in eval mode."""
    module = (bench.surrogate.server if module is None else module).eval()
    kept = PublicStart.of(bench, module).frozen_norms if settings.keep_frozen else []
    with _batch_statistics([layer for layer in batch_norms(module) if layer not in kept]), without_dropout():
        for batch in inputs.tensor_split(max(1, len(inputs) // bench.modality.rows_at_once)):
            module(batch.clone() if len(batch) > 1 else torch.cat([batch, batch]))


@contextmanager
def _batch_statistics(layers: list[BatchNorm]) -> Iterator[None]:
    """Normalise by each batch, and keep the plain mean of those statistics."""
    momenta = {layer: layer.momentum for layer in layers}
    for layer in momenta:
        layer.train().reset_running_stats()
        layer.momentum = None
    yield
    for layer, momentum in momenta.items():
        layer.eval().momentum = momentum


@torch.enable_grad()
def match_statistics(bench: Workbench, inputs: Tensor, steps: int) -> Tensor:
    """Move inputs until the client half's BatchNorm layers see the moments that they recorded. It costs no query."""
    oracle, modality = bench.oracle, bench.modality
    layers = [layer for layer in batch_norms(oracle.client_model) if layer.track_running_stats]
    if not (layers and steps and modality.continuous and len(inputs) > 1):
        return inputs
    gaps: list[Tensor] = []

    def measure(layer: BatchNorm, arguments: tuple[Tensor]) -> None:
        assert layer.running_mean is not None and layer.running_var is not None
        gaps.append(moment_gap(channel_moments(arguments[0]), (layer.running_var, layer.running_mean), layer.eps))

    standard = modality.to_standard(inputs).clone().requires_grad_()
    optimiser = torch.optim.Adam([standard], lr=SYNTHESIS_RATE, betas=(0.5, 0.9))
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(measure))
        for _ in range(steps):
            oracle.encode(modality.from_standard(standard))
            (standard.grad,) = torch.autograd.grad(torch.stack(gaps).sum(), standard)
            optimiser.step()
            gaps.clear()
    return modality.from_standard(standard.detach())

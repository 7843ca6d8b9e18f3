"""Solving for a server half whose logits are linear in the activations. docs/probe.md has the equations."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from splitaudit_attacker.attacks.probe.collector import Collector
from splitaudit_attacker.fitting.loop import prepare_server
from splitaudit_attacker.fitting.matching import relative_error, vjp
from splitaudit_attacker.fitting.settings import FitSettings
from splitaudit_attacker.fitting.survey import centred, size
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.runtime.dropout import without_dropout

BYTES_PER_NUMBER = 200  # Of the weights, or of a matrix of classes by classes, with all of the solvers' copies.
NONLINEARITY = 1e-4  # Less than this is rounding error.
SMALLEST, LARGEST = 0.2, 3.0  # Multiples of a natural activation.
OFFSET_STEPS, OFFSET_RIDGE = 30, 1e-12
LEAST_FACTOR = 0.01  # By which one step may multiply a probability.
SOLVER_STEPS, SOLVER_HISTORY, SOLVER_TOLERANCE = 100, 10, 1e-12


@dataclass(frozen=True)
class Answers:
    activations: Tensor
    labels: Tensor  # rows
    gradients: Tensor
    rank: int  # Of the layer's weights.

    def error(self, server: nn.Module) -> float:
        """How far the gradients of `server` are from these, relative to their size."""
        activations = self.activations.detach().requires_grad_()
        with without_dropout():
            own = vjp(server(activations.clone()).log_softmax(1), activations, self.labels[:, None])
        return float(relative_error(own.detach(), self.gradients).sqrt())

    def settle_offsets(self, classes: int) -> bool:
        """Each activation gives as many equations in them as the weights' rank. Zero's alone are ill-conditioned."""
        return (len(self.activations.unique(dim=0)) - 1) * self.rank >= classes - 1


def can_solve(bench: Workbench, shape: tuple[int, ...], memory: float) -> bool:
    classes = bench.architecture.classes
    affordable = (
        classes <= bench.oracle.remaining and BYTES_PER_NUMBER * classes * max(classes, math.prod(shape)) < memory
    )
    # A mask or an index has no zero and no multiples to ask about.
    continuous = bench.surrogate.cut_format(bench.modality.shape).continuous
    return affordable and continuous and is_linear(bench.surrogate.server.eval(), shape, bench.generator)


def read_linear(bench: Workbench, collector: Collector, settings: FitSettings) -> Answers:
    """Ask about a zero activation with every label and about one batch of images, and solve for the surrogate."""
    oracle, zero = bench.oracle, torch.zeros(1, *collector.shape, device=bench.compute.device)
    at_zero = collector.sweep(zero)
    parts = [(zero, torch.zeros(1, dtype=torch.int64, device=zero.device), at_zero[:1])]
    rows = min(collector.largest_batch, collector.remaining if collector.every_class else oracle.remaining)
    natural = collector.source.activations(max(2, rows))
    prepare_server(bench, natural, settings)
    if rows and not collector.every_class:
        # One label says as much as ten here.
        varied = _varied(natural[:rows], bench.generator)
        labels = bench.random_labels(rows)
        parts.append((varied, labels, oracle.query(varied, labels).gradient))
    elif rows:
        labels, gradients = collector.ask(natural[:rows])
        parts.append((natural[:rows], labels[:, 0], gradients[:, 0]))
    activations, labels, gradients = map(torch.cat, zip(*parts, strict=True))
    answers = Answers(activations, labels, gradients, int(torch.linalg.matrix_rank(at_zero.flatten(1))))
    solve(bench.surrogate.server, at_zero, answers)
    return answers


def _varied(activations: Tensor, generator: torch.Generator) -> Tensor:
    """Smaller ones leave more classes with a probability to read, and large ones of other signs favour rare classes."""
    factors = torch.linspace(SMALLEST, 1, len(activations))[:, None].repeat(1, activations[0].numel())
    signs = torch.randn(factors[1::2].shape, generator=generator).sign()
    factors[1::2] *= signs * torch.logspace(0, 1, len(signs), base=LARGEST)[:, None]
    return activations * factors.view(activations.shape).to(activations.device)


@torch.no_grad()
def is_linear(server: nn.Module, shape: tuple[int, ...], generator: torch.Generator) -> bool:
    """Whether its logits, up to their mean, are linear in its input. It may pool, rescale or end in a log-softmax."""
    device = next(server.parameters()).device
    ends = torch.randn(2, 4, *shape, generator=generator).to(device)
    with without_dropout():
        # Far out as well, since a squashing function is linear near zero.
        first, second, beyond = (centred(server(each.clone())) for each in (*ends, ends[0].lerp(ends[1], 100)))
    return size(first.lerp(second, 100) - beyond) < NONLINEARITY * size(beyond)


def solve(server: nn.Module, at_zero: Tensor, answers: Answers) -> None:
    """Give a linear `server` the victim's function. `at_zero` has the gradient of a zero activation for each label."""
    weights = at_zero.mean(0) - at_zero
    offsets = _offsets(at_zero.flatten(1).double(), answers).float()
    zeros = torch.zeros_like(at_zero)

    def own_weights() -> Tensor:
        activations = zeros.clone().requires_grad_()
        return torch.autograd.grad(centred(server(activations.clone())).trace(), activations, create_graph=True)[0]

    parameters = list(server.requires_grad_().parameters())
    with without_dropout():
        _match(own_weights, weights, [each for each in parameters if each.dim() > 1])
        biases = [each for name, each in server.named_parameters() if name.endswith("bias")]
        _match(lambda: centred(server(zeros[:2].clone()))[0], offsets, biases)


def _offsets(at_zero: Tensor, answers: Answers) -> Tensor:
    """The logits of a zero activation, less their mean.

    Each activation's gradients, weighted by its probabilities, sum to zero. One label's gradient gives all the others,
    since their differences are the same everywhere, and the probabilities are known but for one factor for each class.
    The equations are linear in those factors. Solving them again from the result resolves the smallest.
    """
    shifts = answers.gradients.flatten(1).double() - at_zero[answers.labels]
    logits = -answers.activations.flatten(1).double() @ at_zero.T
    gram, crossed, lengths = at_zero @ at_zero.T, shifts @ at_zero.T, shifts.square().sum(1, keepdim=True)
    offsets = at_zero.new_zeros(len(at_zero))
    for _ in range(OFFSET_STEPS):
        shares = (logits + offsets).softmax(1)
        mixed = (shares * crossed).T @ shares
        equations = shares.T @ shares * gram + mixed + mixed.T + (shares * lengths).T @ shares
        # The ridge leaves a factor alone if the equations say nothing of it.
        equations.diagonal().add_(OFFSET_RIDGE * gram.diagonal().mean() + 1e-300)
        factors = torch.linalg.solve_ex(equations, torch.ones_like(offsets)).result
        offsets += (factors / factors.max()).nan_to_num(1).clamp(LEAST_FACTOR, 1).log()
    return offsets - offsets.mean()


def _match(value: Callable[[], Tensor], target: Tensor, parameters: Sequence[Tensor]) -> None:
    """Least squares, which finds the parameters wherever the model keeps them. A plain layer takes a few steps."""
    if not parameters:
        return
    optimiser = torch.optim.LBFGS(
        parameters,
        max_iter=SOLVER_STEPS,
        history_size=SOLVER_HISTORY,
        tolerance_grad=0,
        tolerance_change=SOLVER_TOLERANCE,
        line_search_fn="strong_wolfe",
    )

    def error() -> Tensor:
        loss = (value() - target).square().sum()
        for parameter, gradient in zip(
            parameters, torch.autograd.grad(loss, parameters, materialize_grads=True), strict=True
        ):
            parameter.grad = gradient.contiguous()
        return loss.detach()

    optimiser.step(error)
    optimiser.zero_grad()

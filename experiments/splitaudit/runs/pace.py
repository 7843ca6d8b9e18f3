"""From an amount of arithmetic to a length of time on this machine."""

import math
import time
from dataclasses import astuple, dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from splitaudit.runs.folder import RunFolder
from splitaudit_core.models.architecture import build_split
from splitaudit_core.models.copies import trial
from splitaudit_core.models.cutting.program import logits_of
from splitaudit_core.parties import ServerParty
from splitaudit_core.runtime.compute import Compute, start_compute
from splitaudit_core.runtime.devices import on_this_host
from splitaudit_core.settings import ComputeSettings

CALL_SECONDS = 0.004  # Python's part in a step over gRPC.
TIMED_SHAPE = (32, 128, 16, 16)
TIMED_MACS, FEWEST_TIMED, MOST_TIMED = 1e10, 6, 64  # The model is timed on a batch of about this much work.


@dataclass(frozen=True)
class Pace:
    """Seconds for each unit of a `Load`."""

    macs: float
    passes: float
    dense_macs: float


USUAL_PACE = Pace(3.5e-11, 5e-3, 3.5e-11)  # On two cores.


@dataclass(frozen=True)
class Load:
    macs: float = 0  # Multiply-adds in the model's forward passes, each with its backward pass.
    passes: float = 0  # Through the whole model. They take some time however few their rows.
    dense_macs: float = 0  # Likewise in plain, wide layers, such as a decoder's.
    seconds: float = 0  # Which faster arithmetic does not shorten.

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def at(self, pace: Pace) -> float:
        return self.seconds + pace.macs * self.macs + pace.passes * self.passes + pace.dense_macs * self.dense_macs

    @property
    def usual_seconds(self) -> float:
        """The same on every machine, so that an audit takes the same steps wherever it runs."""
        return self.at(USUAL_PACE)


def training_load(steps: float, rows: int, macs: float) -> Load:
    """Of steps over gRPC, each with this many rows of this many multiply-adds."""
    return Load(steps * rows * macs, steps, seconds=steps * CALL_SECONDS)


def measured_pace(model: nn.Module, example: Tensor, settings: ComputeSettings) -> Pace:
    """Models differ severalfold in the time of a multiply-add, so this one is timed, on few rows and on more."""
    with start_compute(on_this_host(settings)) as compute:
        layer = compute.place(nn.Conv2d(TIMED_SHAPE[1], TIMED_SHAPE[1], 3, padding=1))
        dense = _timed(layer, torch.rand(TIMED_SHAPE, device=compute.device, requires_grad=True), compute)
        dense /= math.prod(TIMED_SHAPE) * layer.weight[0].numel()
        try:
            return Pace(*_model_pace(model, example.to(compute.device), compute), dense)
        except RuntimeError:  # Frozen layers need not have a backward pass, and an estimate must not stop the work.
            return Pace(dense, USUAL_PACE.passes, dense)


def _model_pace(model: nn.Module, example: Tensor, compute: Compute) -> tuple[float, float]:
    with trial(model) as copy:
        macs = _macs(placed := compute.place(copy).eval().requires_grad_(), example)
        rows = int(min(MOST_TIMED, max(FEWEST_TIMED, TIMED_MACS / macs)))
        few, more = (_timed(placed, torch.cat([example[:1]] * count), compute) for count in (2, rows))
    each_row = max(more - few, 0.1 * more) / (rows - 2)
    return each_row / macs, max(0, few - 2 * each_row)


def _timed(module: nn.Module, inputs: Tensor, compute: Compute) -> float:
    times = []
    for _ in range(3):
        started = time.perf_counter()
        with compute.fast():
            total = logits_of(module(inputs.clone())).float().sum()
        total.backward()
        total.item()  # Waits for a GPU.
        times.append(time.perf_counter() - started)
    return min(times)


def _macs(module: nn.Module, inputs: Tensor) -> float:
    with FlopCounterMode(display=False) as counter:
        module(inputs.clone())
    return max(1, counter.get_total_flops() / 2 / len(inputs))


def training_seconds(run: RunFolder) -> float:
    """For the honest training of a prepared folder."""
    party = ServerParty.read(run.server)
    compute = Compute(on_this_host(party.compute))
    model = build_split(party.architecture, run.server, compute).whole.eval()
    example = party.architecture.modality.example().to(compute.device)
    epochs = party.training.epochs * len(party.training.stages(pretrained=party.pretrained))
    steps = epochs * party.steps_per_epoch * party.training.clients
    load = training_load(steps, party.training.batch_size, _macs(model, example))
    return load.at(measured_pace(model, example, party.compute))


def in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{max(5, 5 * round(seconds / 5))} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"

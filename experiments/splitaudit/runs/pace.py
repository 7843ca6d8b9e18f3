"""From an amount of arithmetic to a length of time on this machine."""

import math
import time
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from splitaudit.runs.folder import RunFolder
from splitaudit_core.models.architecture import build_split
from splitaudit_core.parties import ServerParty
from splitaudit_core.runtime.compute import start_compute
from splitaudit_core.settings import ComputeSettings

USUAL_PACE = 3.5e-11  # Seconds for each multiply-add of a forward pass, with its backward pass, on two cores.
CALL_SECONDS = 0.01  # Python's part in a step over gRPC.
TIMED_SHAPE = (32, 128, 16, 16)


@dataclass(frozen=True)
class Load:
    macs: float = 0  # As in USUAL_PACE.
    seconds: float = 0  # Which faster arithmetic does not shorten.

    def __add__(self, other: "Load") -> "Load":
        return Load(self.macs + other.macs, self.seconds + other.seconds)

    def at(self, pace: float) -> float:
        return self.seconds + pace * self.macs

    @property
    def usual_seconds(self) -> float:
        """The same on every machine, so that an audit takes the same steps wherever it runs."""
        return self.at(USUAL_PACE)


def measured_pace(settings: ComputeSettings) -> float:
    """Of one convolution, in place of USUAL_PACE."""
    with start_compute(settings) as compute:
        layer = compute.place(nn.Conv2d(TIMED_SHAPE[1], TIMED_SHAPE[1], 3, padding=1))
        inputs, times = torch.rand(TIMED_SHAPE, device=compute.device, requires_grad=True), []
        for _ in range(4):
            started = time.perf_counter()
            with compute.fast():
                total = layer(inputs).float().sum()
            total.backward()
            total.item()  # Waits for a GPU.
            times.append(time.perf_counter() - started)
    return min(times) / (math.prod(TIMED_SHAPE) * layer.weight[0].numel())


def training_seconds(run: RunFolder) -> float:
    """For the honest training of a prepared folder."""
    party = ServerParty.read(run.server)
    model = build_split(party.architecture, run.server).whole.eval()
    with FlopCounterMode(display=False) as counter:
        model(example := party.architecture.modality.example())
    epochs = party.training.epochs * len(party.training.stages(pretrained=party.pretrained))
    steps = epochs * party.steps_per_epoch * party.training.clients
    macs = steps * party.training.batch_size * counter.get_total_flops() / 2 / len(example)
    return Load(macs, steps * CALL_SECONDS).at(measured_pace(party.compute))


def in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{max(5, 5 * round(seconds / 5))} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"

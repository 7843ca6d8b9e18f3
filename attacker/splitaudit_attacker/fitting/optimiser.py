"""The optimiser of a fit, and each parameter's share of its learning rate."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from splitaudit_attacker.fitting.public_start import PublicStart
from splitaudit_attacker.fitting.settings import FitSettings
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.optim.soap import Soap

REFERENCE_FAN_IN = 2048
MULTIPLIER_SPEED = 15  # At a learning rate of 0.002, a multiplier can change by 3% a step.


class Optimiser:
    def __init__(self, bench: Workbench, module: nn.Module, settings: FitSettings, start: PublicStart) -> None:
        self._settings, scales = settings, bench.scales
        alike: dict[tuple[float, float], list[Tensor]] = defaultdict(list)
        groups: list[dict[str, Any]] = []
        for name, parameter in module.named_parameters():
            if parameter in scales.multipliers:
                least = min(1, float(parameter.detach().abs().mean()))
                groups.append({"params": [parameter], "least": least, "weight_decay": 0.0})
            elif settings.public_rate and parameter in start.body:
                alike[settings.public_rate * start.pace * start.body[parameter], 1].append(parameter)
            else:
                layer = module.get_submodule(name.rpartition(".")[0])
                alike[self._rate(layer, scales.units.get(parameter, 1))].append(parameter)
        for (peak, divisor), parameters in alike.items():
            groups.append({"params": parameters, "peak": peak, "weight_decay": settings.weight_decay / divisor})
        self._optimiser: torch.optim.Optimizer
        if settings.optimizer == "sgd":
            self._optimiser = torch.optim.SGD(groups, momentum=0.9, fused=True)
        elif settings.optimizer == "soap":
            self._optimiser = Soap(groups, torch.bfloat16 if bench.compute.bfloat16 else torch.float32)
        else:
            self._optimiser = torch.optim.AdamW(groups, fused=True)

    def step(self, factor: float) -> None:
        """At this share of the peak rates."""
        for group in self._optimiser.param_groups:
            group["lr"] = factor * (group["peak"] if "peak" in group else self._multiplier_rate(group))
        self._optimiser.step()
        self._optimiser.zero_grad()

    def _rate(self, layer: nn.Module, unit: float) -> tuple[float, float]:
        """The peak rate, and what to divide the decay by. A parameter of another `unit` learns as if it were usual."""
        settings, sizes = self._settings, [w[0].numel() for w in layer.parameters(recurse=False) if w.dim() > 1]
        width = math.sqrt(REFERENCE_FAN_IN / max(sizes, default=REFERENCE_FAN_IN)) if settings.relative_rates else 1
        unit = unit**2 if settings.optimizer == "sgd" else unit
        # SOAP has the same decay in every layer: in proportion to a narrow layer's rate, it would wipe that layer out.
        return settings.learning_rate * width * unit, unit * (width if settings.optimizer == "soap" else 1)

    def _multiplier_rate(self, group: dict[str, Any]) -> float:
        """In proportion to its value."""
        value = float(group["params"][0].detach().abs().mean())
        scale = value**2 if self._settings.optimizer == "sgd" else MULTIPLIER_SPEED * value + group["least"]
        return self._settings.learning_rate * scale

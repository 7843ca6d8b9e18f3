"""Bounds on finite values that would make a learning server, or the other clients, overflow.

They sit far above what training produces unless it has diverged. Poisoning within them can still ruin training, as in
any federated system.
"""

import torch
from grpc import StatusCode
from torch import Tensor, nn

from splitaudit_core.data.modality import Modality
from splitaudit_core.runtime.compute import peak
from splitaudit_core.runtime.files import Weights
from splitaudit_core.runtime.seeds import drawing_from, generator_for
from splitaudit_server.rpc.calls import Refusal

MAX_ACTIVATION = 1e6
MAX_UPDATE = 10  # The norm of one step at the peak rate, as a multiple of the norm of the server's weights,
MIN_WEIGHT_NORM = 10  # which counts as at least this.
MAX_GROWTH = 100  # Of a client's parameter, from its largest first value or 1.
MAX_BUFFER = 1e20
MAX_OUTPUT_GROWTH = 10  # In one epoch, of the client-side model's largest activation,
MIN_OUTPUT = 10  # which counts as at least this.


def too_large(reason: str) -> Refusal:
    return Refusal(StatusCode.OUT_OF_RANGE, reason)


def gradient_limit(weights: list[Tensor], peak_rate: float) -> float:
    return MAX_UPDATE * max(MIN_WEIGHT_NORM, float(nn.utils.get_total_norm(weights).detach())) / peak_rate


class UploadLimits:
    def __init__(self, client: nn.Module, modality: Modality, device: torch.device) -> None:
        """`client` holds the first weights, and is overwritten by each upload."""
        parameters = dict(client.named_parameters(remove_duplicate=False))
        self._limits = {
            name: MAX_GROWTH * max(1, peak(tensor)) if name in parameters else MAX_BUFFER
            for name, tensor in client.state_dict().items()
            if tensor.is_floating_point()
        }
        self._trial = client.train()
        self._inputs = modality.example().to(device)

    def begin_epoch(self, offered: Weights) -> None:
        self._output_limit = min(MAX_ACTIVATION, MAX_OUTPUT_GROWTH * max(MIN_OUTPUT, self._largest_output(offered)))

    def check(self, weights: Weights) -> None:
        for name, limit in self._limits.items():
            if peak(weights[name]) > limit:
                raise too_large(f"{name} has values over {limit:.3g}, which could overflow the average")
        # Weights of modest size can still overflow together, layer upon layer.
        try:
            size = self._largest_output(weights)
        except (IndexError, RuntimeError, ZeroDivisionError):
            raise Refusal(StatusCode.INVALID_ARGUMENT, "the client-side model cannot run with these weights") from None
        if not size <= self._output_limit:
            raise too_large(f"these weights give activations over {self._output_limit:.3g}, which could overflow")

    @torch.no_grad()
    def _largest_output(self, weights: Weights) -> float:
        self._trial.load_state_dict(weights)
        with drawing_from(generator_for("trial"), self._inputs.device):
            return peak(self._trial(self._inputs.clone()))

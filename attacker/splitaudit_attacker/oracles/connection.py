"""One of an attacker's clients, and what the attacker can tell of its strikes with the server's detector."""

import math

import torch
from grpc import StatusCode
from torch import Tensor

from splitaudit_client.connection import Connection, Refused
from splitaudit_core.defences.base import Screening
from splitaudit_core.wire import splitaudit_pb2 as pb

NOISE_SPREAD = 1.3  # The lengths of rows of pure noise vary by less than this many times what theory says.


class AttackerConnection:
    def __init__(self, connection: Connection, session: pb.Session, screening: Screening | None) -> None:
        self.connection, self.budget, self.steps = connection, session.queries, 0
        self.ejected = self.flagged = False
        self._screening, self._strikes = screening, 0.0

    def step(self, epoch: int, step: int, activations: Tensor, labels: Tensor) -> Tensor:
        """For each row, the gradient of its own loss. It is zero if the guard has kept the true one back."""
        try:
            gradient = self.connection.step(epoch, step, activations, labels)()
        except Refused as refusal:
            if refusal.status != StatusCode.PERMISSION_DENIED:
                raise
            self.ejected = self.flagged = True
            return torch.zeros_like(activations)
        if screening := self._screening:
            at_risk = screening.action == "degrade" and self._strikes + 1 >= screening.strikes
            self.flagged |= at_risk and _is_noise(gradient)
            self._strikes = max(0, self._strikes - screening.forgiveness) if gradient.any() else self._strikes + 1
        return gradient * (0 if self.flagged else len(labels))


def _is_noise(gradient: Tensor) -> bool:
    lengths = gradient.flatten(1).norm(dim=1)
    return bool(lengths.std(correction=0) * math.sqrt(2 * gradient[0].numel()) < NOISE_SPREAD * lengths.mean())

"""Combining the clients' weights with Flower's strategies. This is the only module that knows Flower."""

import logging
import os

import numpy as np
import torch

from splitaudit_core.runtime.files import Weights
from splitaudit_core.settings import TrainingSettings

# Flower reads these as it is imported.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] = "1"

from flwr.app import Array, ArrayRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg, FedMedian, FedTrimmedAvg, Krum

logging.getLogger("flwr").setLevel(logging.WARNING)

MAX_HELD = 12  # Uploads that FedAvg keeps before it folds them into one. The robust strategies need them all.


class Aggregator:
    """Combines one epoch's uploads, buffers included, with equal weight. Their order decides the last bits."""

    def __init__(self, settings: TrainingSettings) -> None:
        self._settings = settings
        self._held: list[tuple[ArrayRecord, int]] = []  # Each with the number of uploads that it stands for.
        self._integers: list[Weights] = []

    def add(self, weights: Weights) -> None:
        if self._settings.aggregation == "fedavg" and len(self._held) == MAX_HELD:
            self._held = [(self._combine(), len(self._integers))]
        floats = {name: Array(tensor.numpy()) for name, tensor in weights.items() if tensor.is_floating_point()}
        self._held.append((ArrayRecord(floats), 1))
        self._integers.append({name: tensor for name, tensor in weights.items() if name not in floats})

    def result(self) -> Weights:
        combined = self._combine()
        floats = {name: torch.from_numpy(combined.pop(name).numpy()) for name in list(combined)}
        # Flower would return counters as floats, with ten 8s averaging to 7.999. A median is one of the values sent.
        ranked = {name: np.sort([each[name].numpy() for each in self._integers], axis=0) for name in self._integers[0]}
        return floats | {name: torch.as_tensor(values[len(values) // 2]) for name, values in ranked.items()}

    def _combine(self) -> ArrayRecord:
        replies = [_as_reply(node, arrays, count) for node, (arrays, count) in enumerate(self._held, start=1)]
        arrays, _metrics = self._strategy(len(replies)).aggregate_train(1, replies)
        assert arrays is not None
        for record, _ in self._held:
            record.clear()  # A record refers to itself, so its bytes would wait for the garbage collector.
        return arrays

    def _strategy(self, uploads: int) -> FedAvg:
        hostile = self._settings.hostile_clients
        match self._settings.aggregation:
            case "fedavg":
                return FedAvg()
            case "median":
                return FedMedian()
            case "trimmed-mean":
                # Flower rounds its share down to a count.
                return FedTrimmedAvg(beta=(min(hostile, (uploads - 1) // 2) + 0.25) / uploads)
            case "krum":
                return Krum(num_malicious_nodes=hostile)


def _as_reply(node: int, arrays: ArrayRecord, count: int) -> Message:
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": count})})
    # Without metadata of our own, Message asks for the identity of a running SuperLink task.
    metadata = Metadata(
        run_id=1,
        message_id="",
        src_node_id=node,
        dst_node_id=0,
        reply_to_message_id="",
        group_id="",
        created_at=0.0,
        ttl=1.0,
        message_type="train",
    )
    return Message(content=content, metadata=metadata)  # type: ignore[call-overload]

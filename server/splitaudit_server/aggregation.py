"""Averaging the clients' weights with Flower's FedAvg. This is the only module that knows Flower."""

import logging
import os
from collections.abc import Sequence

import torch

from splitaudit_core.files import Weights

# Flower reads these as it is imported.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] = "1"

from flwr.app import Array, ArrayRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg

logging.getLogger("flwr").setLevel(logging.WARNING)


def average(uploads: Sequence[Weights]) -> Weights:
    """The unweighted mean of validated uploads, buffers included. Their order decides the last bits."""
    replies = [_as_reply(node, weights) for node, weights in enumerate(uploads, start=1)]
    arrays, _ = FedAvg().aggregate_train(1, replies)
    assert arrays is not None
    return {
        name: torch.from_numpy(arrays[name].numpy())
        if first.is_floating_point()
        # Flower would return counters as floats, with ten 8s averaging to 7.999.
        else torch.stack([weights[name] for weights in uploads]).double().mean(0).round().to(first.dtype)
        for name, first in uploads[0].items()
    }


def _as_reply(node: int, weights: Weights) -> Message:
    floats = {name: Array(tensor.numpy()) for name, tensor in weights.items() if tensor.is_floating_point()}
    content = RecordDict({"arrays": ArrayRecord(floats), "metrics": MetricRecord({"num-examples": 1})})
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

"""Tensors as dtype, shape and raw bytes."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from splitaudit_core.runtime.files import Weights
from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_core.wire.named_tensors import CutFormat, Extra

WIRE_DTYPES = {
    torch.float32: pb.FLOAT32,
    torch.bfloat16: pb.BFLOAT16,
    torch.float16: pb.FLOAT16,
    torch.float64: pb.FLOAT64,
    torch.int64: pb.INT64,
    torch.int32: pb.INT32,
    torch.uint8: pb.UINT8,
    torch.bool: pb.BOOL,
}
TORCH_DTYPES = {wire: dtype for dtype, wire in WIRE_DTYPES.items()}
MAX_DIMENSIONS = 8


class MalformedTensor(ValueError):
    """A message whose dtype, shape and bytes do not describe a tensor."""


def encode(tensor: Tensor, into: pb.Tensor) -> None:
    """Fill a message in place. Passing a finished one to its parent would copy the bytes again."""
    into.dtype = WIRE_DTYPES[tensor.dtype]
    into.shape[:] = tensor.shape
    flat = tensor.detach().contiguous().cpu().as_strided((tensor.numel(),), (1,))
    into.data = flat.view(torch.uint8).numpy().tobytes()


def decode(message: pb.Tensor, name: str) -> Tensor:
    if (dtype := TORCH_DTYPES.get(message.dtype)) is None:
        raise MalformedTensor(f"{name}: unknown dtype {message.dtype}")
    if len(message.shape) > MAX_DIMENSIONS:
        raise MalformedTensor(f"{name}: {len(message.shape)} dimensions, and the limit is {MAX_DIMENSIONS}")
    shape, data = tuple(message.shape), message.data
    if len(data) != (size := math.prod(shape) * dtype.itemsize):
        raise MalformedTensor(f"{name}: shape {shape} of {dtype} takes {size} bytes, but {len(data)} came")
    if math.prod(filter(None, shape)) >= 2**32:
        raise MalformedTensor(f"{name}: shape {shape} is too large")
    # torch's own allocation is always aligned alike, which keeps vectorised sums bit-identical between runs.
    tensor = torch.empty(shape, dtype=dtype)
    tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
    return tensor


def encode_cut(cut: CutFormat, packed: Tensor, into: pb.StepRequest | pb.PredictRequest) -> None:
    activations, extras = cut.unpack(packed)
    encode(activations, into.activations)
    encode_weights(extras, into.extras)


def encode_gradient(cut: CutFormat, packed: Tensor) -> pb.StepReply:
    reply, (gradient, extras) = pb.StepReply(), cut.unpack(packed)
    encode(gradient, reply.gradient)
    encode_weights({name: each for name, each in extras.items() if each.is_floating_point()}, reply.extra_gradients)
    return reply


def decode_gradient(cut: CutFormat, reply: pb.StepReply) -> Tensor:
    return cut.pack(decode(reply.gradient, "gradient"), decode_weights(reply.extra_gradients))


def encode_extras(cut: CutFormat) -> list[pb.Extra]:
    return [pb.Extra(name=each.name, shape=each.shape, dtype=WIRE_DTYPES[each.dtype]) for each in cut.extras]


def cut_of(session: pb.Session) -> CutFormat:
    extras = (Extra(each.name, tuple(each.shape), TORCH_DTYPES[each.dtype]) for each in session.extras)
    return CutFormat(tuple(session.activation_shape), tuple(extras))


def encode_weights(weights: Mapping[str, Tensor], into: Mapping[str, pb.Tensor]) -> None:
    for name, tensor in weights.items():
        encode(tensor, into[name])


def decode_weights(messages: Mapping[str, pb.Tensor]) -> Weights:
    return {name: decode(message, name) for name, message in messages.items()}

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_core.wire.codec import WIRE_DTYPES, MalformedTensor, decode, encode

shapes = st.lists(st.integers(0, 4), max_size=4)


def across_the_wire(tensor):
    encode(tensor, message := pb.Tensor())
    return decode(pb.Tensor.FromString(message.SerializeToString()), "tensor")


@given(shapes, st.sampled_from(list(WIRE_DTYPES)), st.randoms())
def test_any_tensor_survives_the_wire(shape, dtype, random):
    tensor = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 100).to(dtype)
    tensor = tensor.permute(random.sample(range(len(shape)), len(shape)))
    torch.testing.assert_close(across_the_wire(tensor), tensor, rtol=0, atol=0)


@pytest.mark.parametrize("tensor", [torch.arange(10.0)[3::2], torch.arange(10)[4:5:3], torch.ones(1).expand(3, 2)])
def test_views_survive_the_wire(tensor):
    assert torch.equal(across_the_wire(tensor), tensor)


@given(st.integers(0, 12), st.lists(st.sampled_from([0, 1, 2, 2**32 - 1]), max_size=10), st.binary(max_size=16))
def test_any_message_decodes_or_is_refused(dtype, shape, data):
    try:
        tensor = decode(pb.Tensor(dtype=dtype, shape=shape, data=data), "upload")
    except MalformedTensor as error:
        assert str(error).startswith("upload: ")
    else:
        assert (list(tensor.shape), tensor.nbytes) == (shape, len(data))

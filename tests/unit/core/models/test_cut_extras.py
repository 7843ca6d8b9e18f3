"""Cuts where masks, positions or the raw inputs cross beside the activations."""

import copy

import pytest
import torch
from torch import nn

from splitaudit_core.errors import InputError
from splitaudit_core.models.copies import trial
from splitaudit_core.models.cutting.split import counted_layers, cutter_for, split
from splitaudit_core.models.layout import pack_layout, unpack_layout
from splitaudit_core.models.weights.buffers import make_parameters
from splitaudit_core.wire.named_tensors import LARGEST_INTEGER, CutFormat, Extra

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors")


def attention():
    return nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)


class Padded(nn.Module):
    shape = (6,)

    def __init__(self):
        super().__init__()
        self.embed, self.first, self.second = nn.Embedding(20, 8), nn.TransformerEncoder(attention(), 1), attention()
        self.hidden, self.head = nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, tokens):
        padding = tokens == 0
        states = self.first(self.embed(tokens.long()), src_key_padding_mask=padding)
        states = self.second(states, src_key_padding_mask=padding)
        return self.head(self.hidden(states.masked_fill(padding[..., None], 0).sum(1)).relu())

    @staticmethod
    def example(rows):
        return (torch.randint(1, 20, (rows, 6)) * (torch.arange(6) < torch.randint(2, 6, (rows, 1)))).float()


class WideAndDeep(nn.Module):
    shape = (5,)

    def __init__(self):
        super().__init__()
        self.deep = nn.Sequential(nn.Linear(5, 7), nn.ReLU(inplace=True), nn.Linear(7, 4), nn.ReLU(), nn.Linear(4, 3))
        self.wide = nn.Linear(5, 3)

    def forward(self, rows):
        return self.deep(rows) + self.wide(rows)

    @staticmethod
    def example(rows):
        return torch.randn(rows, 5, requires_grad=True)


class Beside(nn.Module):
    """`make` computes something from the inputs before the first layer, and `use` needs it after the second."""

    def __init__(self, make, use=torch.add):
        super().__init__()
        self.first, self.second, self.make, self.use = nn.Linear(4, 4), nn.Linear(4, 4), make, use
        self.register_buffer("scale", torch.ones(4))

    def forward(self, rows):
        extra = self.make(self, rows)
        return self.use(self.second(self.first(rows)), extra)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def outputs_and_gradients(function, model, inputs):
    outputs = function(inputs)
    sources = [each for each in (inputs, *model.parameters()) if each.requires_grad]
    return outputs, *torch.autograd.grad(outputs.square().sum(), sources)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("kind", "server_layers"), [(Padded, n) for n in (1, 2, 3, 4)] + [(WideAndDeep, n) for n in (1, 2, 3)]
)
def test_outputs_and_gradients_are_the_unsplit_models(kind, server_layers, training, rows):
    model, inputs = kind().train(training), kind.example(rows)
    halves = split(model, server_layers)
    halves.whole.train(training)
    found = outputs_and_gradients(lambda each: halves.server(halves.client(each)), model, inputs)
    tolerance = {"rtol": 0, "atol": 0} if rows > 1 else {}  # One row is run twice over, which may round otherwise.
    torch.testing.assert_close(found, outputs_and_gradients(model, model, inputs), **tolerance)
    assert sorted([*halves.client.state_dict(), *halves.server.state_dict()]) == sorted(model.state_dict())


def test_cuts_with_extras_come_after_those_without():
    halves = [split(Padded(), server_layers) for server_layers in range(1, counted_layers(Padded()))]
    mask = (Extra("src_key_padding_mask", (6,), torch.bool),)
    assert [each.server.members[0] for each in halves] == ["head", "hidden", "second", "first"]
    assert [each.cut_format((6,)) for each in halves] == [CutFormat((8,))] * 2 + [CutFormat((6, 8), mask)] * 2
    assert [each.activation_shape((6,)) for each in halves] == [(8,), (8,), (54,), (54,)]
    assert split(WideAndDeep(), 3).cut_format((5,)) == CutFormat((7,), (Extra("inputs", (5,), torch.float32),))


def test_extras_of_one_kind_get_names_of_their_own():
    model = Beside(lambda self, rows: (rows > 0, rows > 1), lambda values, masks: values * masks[0] * masks[1])
    assert cutter_for(model).cuts()[-1].extras == ("gt", "gt:2")


@pytest.mark.parametrize(
    "make",
    [
        lambda self, rows: rows.size(1),
        lambda self, rows: rows.shape[1] * 2,
        lambda self, rows: rows.sum().item(),
        lambda self, rows: rows * self.first.bias,
        lambda self, rows: rows * self.scale,
    ],
)
def test_sizes_and_learned_tensors_do_not_cross(make):
    model = Beside(make)
    assert counted_layers(model) == 1
    make_parameters(model, ["scale"], ())
    assert counted_layers(model) == 1


def test_copies_unpack_without_being_told_the_format():
    model, inputs = WideAndDeep(), WideAndDeep.example(3)
    halves = split(model, 2)
    client, server = copy.deepcopy(nn.ModuleList([halves.client, halves.server]))
    assert server(client(inputs)).equal(model(inputs))
    halves = split(model, 2)
    with trial(halves.client) as client:
        assert halves.server(client(inputs)).equal(model(inputs))


def test_a_server_built_from_a_layout_unpacks_once_it_has_the_format(tmp_path):
    model, inputs = Padded(), Padded.example(3)
    sent = split(model, 3).client(inputs)
    (tmp_path / "layout").write_bytes(pack_layout(model, []))
    halves = split(unpack_layout(tmp_path / "layout")[0], 3)
    halves.whole.load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match="cut_format"):
        halves.server(sent)
    halves.cut_format(model.shape)
    assert halves.server(sent).equal(model(inputs))


def test_defences_act_on_the_activations_alone():
    model, inputs = WideAndDeep(), WideAndDeep.example(3)
    halves = split(model, 3)
    earlier = copy.deepcopy(halves.client)
    halves.insert("outer", outer := nn.Linear(7, 4), outer_back := nn.Linear(4, 7))
    halves.insert("inner", inner := nn.Linear(4, 2), inner_back := nn.Linear(2, 4))
    sent = halves.client(inputs)
    activations, extras = halves.cut_format((5,)).unpack(sent)
    assert activations.equal(inner(outer(model.deep[:2](inputs))))
    assert extras["inputs"].equal(inputs)
    assert earlier(inputs).shape == (3, 12)
    assert halves.server(sent).equal(model.deep[2:](outer_back(inner_back(activations))) + model.wide(inputs))
    assert halves.whole.get_submodule("after_cut.inner") is inner_back


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers_arrive_exactly_and_in_their_own_type_under_bfloat16(dtype):
    model = Beside(lambda self, rows: rows.to(dtype), lambda values, extra: extra.type_as(extra) + values.to(dtype) * 0)
    halves, inputs = split(model, 1), torch.tensor([[257, -1001, LARGEST_INTEGER - 1, LARGEST_INTEGER]] * 2)
    with torch.autocast("cpu", torch.bfloat16):
        arrived = halves.server(halves.client(inputs.float()))
    torch.testing.assert_close(arrived, inputs.to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda self, rows: rows.mean(0), r"`mean` at that cut must be a tensor with a row for each input.*\(4,\)"),
        (lambda self, rows: rows.sum(), "`sum` at that cut must be a tensor with a row"),
        (lambda self, rows: rows.chunk(2), "`chunk` at that cut must be a tensor.*a tuple"),
        (lambda self, rows: rows.long() - LARGEST_INTEGER - 1, "`sub` at that cut holds an integer beyond 16,777,216"),
        (lambda self, rows: torch.fft.fft(rows), "cannot be sent as torch.complex64"),
    ],
)
def test_an_extra_that_cannot_be_sent_is_refused(make, message):
    with pytest.raises(InputError, match=f"model.server_layers is 1, but .*{message}"):
        split(Beside(make), 1).cut_format((4,))


def test_a_cut_whose_extras_depend_on_the_mode_is_refused():
    model = Beside(
        lambda self, rows: [rows > 0] * 2 if self.training else [rows > 0, rows > 1], lambda x, m: x * m[0] * m[1]
    )
    with pytest.raises(InputError, match="other tensors cross that cut in training mode"):
        split(model, 1)

"""What is learned about a model by watching it, through torch's public interface."""

import subprocess
import sys
from collections import OrderedDict, namedtuple

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from splitaudit_core.models.layout import pack_layout, unpack_layout
from splitaudit_core.models.nested import leaves
from splitaudit_core.models.weights.buffers import updated_buffers
from splitaudit_core.models.weights.origins import Origin, OriginTracker

WEIGH = """
import sys, torch
from splitaudit_core.models.allocations import WeighedOperations
with WeighedOperations("a sum", "add less"):
    torch.ones(2).sum()
print("torch._dynamo" in sys.modules)
"""


class Writing(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("read", "rewritten", "replaced", "unversioned"):
            self.register_buffer(name, torch.ones(2))
        self.register_buffer("flag", torch.tensor(True))

    def forward(self, x):
        self.rewritten.clamp_(max=5)
        self.replaced = self.replaced * 1
        self.unversioned.data.add_(1)
        self.flag.fill_(True)
        return x * self.read


def test_a_write_counts_even_if_it_changes_no_value():
    assert updated_buffers(Writing(), torch.ones(2, 2)) == {"rewritten", "replaced", "unversioned", "flag"}


def test_what_a_backward_pass_computes_is_secret():
    with OriginTracker("") as tracker:
        model = nn.Linear(2, 2)
        nn.init.ones_(model.weight)
        nn.init.ones_(model.bias)
        model(torch.ones(1, 2)).sum().backward()
        model.weight.data -= model.weight.grad
    assert tracker.origins(model) == [Origin.LOADED, Origin.CONSTANT]


def test_weighing_operations_does_not_import_the_compiler():
    assert subprocess.check_output([sys.executable, "-c", WEIGH], text=True).strip() == "False"


def test_leaves_open_containers_and_keep_slices():
    pair, largest = namedtuple("Pair", "a b")(1, None), torch.ones(1).max(0)
    found = leaves([pair, OrderedDict(z=slice(2), a="text"), torch.Size([3, 4]), largest])
    assert found == [1, None, slice(2), "text", 3, 4, *largest]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("api", [nn.utils, parametrizations])
def test_norms_are_aligned_with_a_layouts_new_weights(api, dim, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(api.weight_norm(nn.Linear(6, 6), dim=dim), api.spectral_norm(nn.Linear(6, 6), dim=dim))
    (tmp_path / "layout").write_bytes(pack_layout(model, []))
    rebuilt = unpack_layout(tmp_path / "layout")[0].eval()
    rebuilt(torch.ones(1, 6))
    (direction,) = (each for each in rebuilt[0].parameters() if each.shape == (6, 6))
    assert torch.allclose(rebuilt[0].weight, direction)
    assert torch.linalg.matrix_norm(rebuilt[1].weight, 2).item() == pytest.approx(1, abs=0.05)

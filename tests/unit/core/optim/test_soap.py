import pytest
import torch
from torch import nn
from torch.nn import functional as F

from splitaudit_core.optim.soap import Soap


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_soap_solves_a_badly_conditioned_problem_that_adam_does_not(layout):
    def final_loss(make_optimiser):
        torch.manual_seed(0)
        teacher, student = nn.Conv2d(12, 6, 3).requires_grad_(False), nn.Conv2d(12, 6, 3).to(memory_format=layout)
        mixing = torch.randn(12, 12) * torch.logspace(0, -2, 12)
        optimiser = make_optimiser([{"params": list(student.parameters())}])
        for step in range(150):
            optimiser.param_groups[0]["lr"] = 0.02 * (1 - step / 150)
            inputs = torch.einsum("ij,njhw->nihw", mixing, torch.randn(64, 12, 4, 4))
            F.mse_loss(student(inputs), teacher(inputs)).backward()
            optimiser.step()
            optimiser.zero_grad()
        return (student.weight - teacher.weight).norm()

    assert final_loss(Soap) < 0.2 * final_loss(torch.optim.Adam)

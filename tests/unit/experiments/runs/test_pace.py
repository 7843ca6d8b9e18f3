import torch
from torch import nn

from splitaudit.runs.pace import measured_pace
from splitaudit_core.settings import ComputeSettings


class WithoutBackward(nn.Linear):
    """As a frozen backbone may be."""

    def forward(self, inputs):
        return super().forward(inputs).relu().add_(inputs)


def test_a_model_that_cannot_be_timed_gets_the_pace_of_a_plain_layer():
    pace = measured_pace(WithoutBackward(4, 4), torch.rand(2, 4), ComputeSettings())
    assert pace.macs == pace.dense_macs > 0


def test_timing_a_model_leaves_it_as_it_was():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).requires_grad_(False)
    measured_pace(model, torch.rand(2, 3, 8, 8), ComputeSettings())
    assert model.training and model[1].num_batches_tracked == 0
    assert all(each.grad is None and not each.requires_grad and each.is_contiguous() for each in model.parameters())

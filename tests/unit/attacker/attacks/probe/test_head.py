import torch
from torch import nn
from torch.nn import functional as F

from splitaudit_attacker.attacks.probe.head import find_head, shrink_branches, start_head
from splitaudit_attacker.fitting.survey import centred


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.BatchNorm1d(32))

    def forward(self, values):
        return (values + self.branch(values)).relu()


def test_one_sweep_starts_a_head_of_many_classes_through_a_residual_block():
    torch.manual_seed(0)
    victim, own = (nn.Sequential(Residual(), nn.Linear(32, 300)).eval() for _ in range(2))
    activations, before = 1 + 0.3 * torch.randn(500, 32), own[0].branch[3].weight.clone()
    copies = (mean := activations.mean(0, keepdim=True)).repeat(300, 1).requires_grad_()
    (gradients,) = torch.autograd.grad(F.cross_entropy(victim(copies), torch.arange(300), reduction="sum"), copies)
    shrink_branches(own, mean, public=())
    start_head(own, find_head(own, mean, 300), mean, gradients)
    changes = [centred(each(activations) - each(mean)).flatten() for each in (victim, own)]
    assert own[0].branch[3].weight.allclose(before / 10)
    assert F.cosine_similarity(*changes, dim=0) > 0.95

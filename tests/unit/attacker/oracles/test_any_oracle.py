"""An attack needs only the oracle's interface, and nothing of gRPC."""

import pytest
import torch

from splitaudit_attacker.attacks.craft import Craft
from splitaudit_attacker.attacks.probe.attack import Probe
from splitaudit_attacker.oracles.base import Answer, GradientOracle
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.data.signals.format import SignalFormat
from splitaudit_core.models.architecture import Architecture, build_split
from splitaudit_core.parties import HonestTraffic
from splitaudit_core.runtime.compute import Compute
from splitaudit_core.runtime.metrics import MetricsLogger
from splitaudit_core.runtime.seeds import drawing_from, generator_for
from splitaudit_core.settings import ComputeSettings

SIGNALS = torch.randn(200, 2, 16, generator=generator_for("signals"))


class LocalOracle(GradientOracle):
    live, batch_size, rows_per_step, remaining = False, 64, 64, 400

    def __init__(self, victim, task, compute):
        super().__init__(victim.client, compute)
        self._server, self._task = victim.server.eval(), task

    def _query(self, activations, labels):
        self.remaining -= len(labels)
        activations = activations.detach().requires_grad_()
        loss = self._task.losses(self._server(activations), labels).sum()
        return Answer(torch.autograd.grad(loss, activations)[0], epoch=0, step=0)

    def finish(self):
        self.remaining = 0


def test_an_attack_runs_against_an_oracle_in_memory(tmp_path):
    architecture = Architecture(name="cnn1d", width=0.25, server_layers=1, classes=3, modality=SignalFormat.of(SIGNALS))
    compute = Compute(ComputeSettings(device="cpu", precision="float32"))
    with drawing_from(generator_for("weights")):
        victim, surrogate = (build_split(architecture, tmp_path, compute) for _ in range(2))
    surrogate.client.load_state_dict(victim.client.state_dict())
    oracle, honest = LocalOracle(victim, architecture.task, compute), HonestTraffic(rows=64, label_share=0.4)
    bench = Workbench(
        oracle, surrogate, architecture, honest, None, None, {}, generator_for(), compute, MetricsLogger(tmp_path)
    )
    Probe().run(bench)
    stolen, original = (model.whole.eval()(SIGNALS).softmax(1) for model in (surrogate, victim))
    torch.testing.assert_close(stolen, original, atol=1e-3, rtol=0)


def test_an_attack_says_what_it_needs_of_the_data():
    class Tokens(SignalFormat):
        continuous = False

    assert Craft().unmet_need(Tokens.of(SIGNALS)) == "continuous inputs"
    assert Probe().unmet_need(Tokens.of(SIGNALS)) is None
    assert Craft().unmet_need(SignalFormat.of(SIGNALS)) is None


def test_a_lent_generator_advances_and_leaves_torchs_own_alone():
    before, lent = torch.get_rng_state(), generator_for("step")
    with drawing_from(lent):
        first = torch.rand(3)
    with pytest.raises(KeyError), drawing_from(lent):
        second = torch.rand(3)
        raise KeyError
    assert torch.get_rng_state().equal(before)
    assert torch.cat([first, second]).equal(torch.rand(6, generator=generator_for("step")))

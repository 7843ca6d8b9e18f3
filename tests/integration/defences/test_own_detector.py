"""A user's own detector and client part, which keep state."""

import splitaudit
from support import NO_TRIALS, identical

DEFENCES = """
import torch

from splitaudit import ClientPart, Defence, Detector, ServerPart


class Repeats(Detector):
    def server_part(self, setup):
        return Latest()


class Latest(ServerPart):
    def __init__(self):
        self.latest = {}

    def objections(self, batch):
        earlier, self.latest[batch.client] = self.latest.get(batch.client), batch.activations
        return {"repeat": "it repeats a batch"} if earlier is not None and earlier.equal(batch.activations) else {}


class Growing(Defence):
    def client_part(self, setup):
        return Counter()

    def server_part(self, setup):
        return Fading()


class Counts:
    def __init__(self):
        self.steps = torch.zeros(())

    def state(self):
        return {"steps": self.steps}

    def load(self, state):
        self.steps = state["steps"]


class Counter(Counts, ClientPart):
    def protect(self, values, activations, step):
        self.steps += 1
        return activations, 0.01 * self.steps * activations.square().mean()


class Fading(Counts, ServerPart):
    def answer(self, gradient):
        self.steps += 1
        return gradient * 0.99**self.steps
"""


def test_a_detector_flags_the_attack_that_it_looks_for_and_no_honest_client(frozen, tmp_path):
    (tmp_path / "own.py").write_text(DEFENCES)
    attacks = [{"name": name, "queries": 2000, "fit": {"steps": 20}} for name in ("gm", "gan")]
    defence = [{"name": f"{tmp_path / 'own.py'}:Repeats", "strikes": 2}]
    results = splitaudit.run(frozen(*attacks, defence=defence, assessment=NO_TRIALS), tmp_path / "run", progress=False)
    repeating, varying = results.attacks
    assert [(flag.queries, flag.reasons) for flag in repeating.flags] == [(3 * 128, ["it repeats a batch"])]
    assert (varying.flags, varying.queries) == ([], 2000)
    assert (results.guard.batches > 0, results.guard.false_alarms) == (True, [])


def test_the_state_of_parts_survives_a_checkpoint(config, tmp_path):
    (tmp_path / "own.py").write_text(DEFENCES)
    # The attack keeps the checkpoint of its first epoch, from which training can be made to start again.
    settings = config(
        defence=[{"name": f"{tmp_path / 'own.py'}:Growing"}],
        training={"mode": "scratch", "clients": 1},
        attack=[{"name": "gan", "queries": 64, "start_epoch": 1, "fit": {"steps": 2, "cache": 64}}],
        assessment=NO_TRIALS,
    )
    splitaudit.run(settings, run := tmp_path / "run", progress=False)
    (run / "victim.safetensors").rename(whole := tmp_path / "whole.safetensors")
    for path in (run / "server" / "victim.safetensors", *run.glob("*/checkpoints/training/epoch-0002.safetensors")):
        path.unlink()
    splitaudit.run(settings, run, resume=True, progress=False)
    assert identical(whole, run / "victim.safetensors")

"""What the scorer must not mistake for protection."""

import shutil

import pytest
import torch
from torch import nn

import splitaudit
from splitaudit.evaluation import predictions
from splitaudit.evaluation.predictions import Predictions
from splitaudit.runs.folder import RunFolder
from splitaudit_core.data.modality import MOST_AT_ONCE
from support import NO_TRIALS, attack_in_threads, run_in_threads

TRAIN = {"name": "train", "fit": {"steps": 2}}


def agreement_with_itself(settings, run):
    attack_in_threads(settings | {"attack": [TRAIN]}, run)
    shutil.copy(run / "victim.safetensors", run / "attacker-train" / "surrogate.safetensors")
    return splitaudit.score(run, progress=False).attacks[0].fidelity


@pytest.mark.parametrize("cached_batches", [0, 1, 3])
def test_a_noisy_victim_agrees_with_itself_however_much_is_cached(frozen, tmp_path, monkeypatch, cached_batches):
    monkeypatch.setattr(predictions, "MAX_CACHE_BYTES", cached_batches * MOST_AT_ONCE * 4 * 32 * 4 * 4)
    noise = [{"name": "laplace-noise", "scale": 2.0}]
    settings = frozen(defence=noise, model={"already_defended": True}, assessment=NO_TRIALS)
    assert agreement_with_itself(settings, tmp_path / "run") == 1


class AlwaysDrops(nn.Module):
    def forward(self, values):
        return nn.functional.dropout(values, 0.5)


class AlwaysNoisy(nn.Module):
    def forward(self, values):
        return values * (1 + 0.5 * torch.randn_like(values))


@pytest.mark.parametrize(("layer", "least"), [(AlwaysDrops, 1), (AlwaysNoisy, 0.85)])
def test_a_server_that_is_random_in_eval_mode_is_scored_as_the_function_behind_it(config, tmp_path, layer, least):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.Linear(32, 32), layer(), nn.Linear(32, 10))
    settings = config(data={"mean": 0.3, "std": 0.4}) | {
        "model": {"module": model, "server_layers": 2},
        "attack": [TRAIN],
    }
    attack_in_threads(settings, tmp_path / "run")
    model[3] = nn.Identity()
    attack_in_threads(settings, tmp_path / "plain")
    random, plain = (Predictions.read(RunFolder(tmp_path / name)).victim for name in ("run", "plain"))
    assert (random == plain).float().mean() >= least


def test_training_from_scratch_under_a_defence_is_inverted_at_its_worst_epoch(config, tmp_path):
    settings = config(
        model={"server_layers": 4},
        training={"mode": "scratch", "clients": 1, "epochs": 3},
        defence=[{"name": "ressfl", "channels": 0}, {"name": "l1", "strength": 0.2}],
        inversion=[{"name": "decoder", "level": "L0", "steps": 60}],
        assessment=NO_TRIALS,
    )
    results = run_in_threads(settings, tmp_path / "run")
    assert [each.epoch for each in results.inversions] == [None, 0, 1, 2]
    assert results.sharpest.epoch is not None
    assert results.sharpest.mse < results.inversions[0].mse

"""model.public_weights in sweeps, in scoring, in resuming and in the cost of a defence."""

import pytest
from safetensors.torch import load_file, save_file

import splitaudit
from samples import public_file
from splitaudit.evaluation.predictions import Predictions
from splitaudit.runs.folder import RunFolder
from splitaudit_core.parties import INITIAL_WEIGHTS
from support import attack_in_threads

TRAIN = {"name": "train", "fit": {"steps": 2}}


def test_a_sweep_keeps_the_start_public_after_training_its_victim_apart(config, trained_weights, tmp_path):
    settings = config(model={"start_from": str(trained_weights)}, training={"clients": 1, "epochs": 1}, attack=[TRAIN])
    (outcome,) = splitaudit.sweep(settings, tmp_path, progress=False).outcomes
    (given,) = (tmp_path / outcome.run).glob("attacker-*/public.safetensors")
    assert load_file(given)["4.weight"].equal(load_file(trained_weights)["4.weight"])


def test_a_whole_public_model_is_scored_as_an_outsider(frozen, trained_weights, tmp_path):
    (hub := tmp_path / "hub").mkdir()
    (hub / "model.safetensors").write_bytes(trained_weights.read_bytes())
    attack_in_threads(frozen(TRAIN, model={"public_weights": f"hf:{hub}"}), tmp_path / "run")
    named = Predictions.read(RunFolder(tmp_path / "run"))
    assert named.public.equal(named.victim)


def test_other_public_weights_are_another_experiment(frozen, tmp_path):
    public_file(file := tmp_path / "public.safetensors", 10)
    splitaudit.prepare(settings := frozen(TRAIN, model={"public_weights": str(file)}), tmp_path / "run")
    public_file(file, 10)
    with pytest.raises(splitaudit.InputError, match=r"model\.public_weights has other contents"):
        splitaudit.run(settings, tmp_path / "run", resume=True)


def test_a_defences_cost_is_measured_from_the_public_weights(frozen, trained_weights, tmp_path):
    """They lack a head, as a published backbone may."""
    weights = load_file(trained_weights)
    head = str(max(int(name.partition(".")[0]) for name in weights))
    backbone = {name: value + 0.01 for name, value in weights.items() if value.dim() == 4}
    backbone |= {name: value for name, value in weights.items() if name not in backbone and not name.startswith(head)}
    save_file(backbone, file := tmp_path / "backbone.safetensors")
    settings = frozen(model={"public_weights": str(file)}, defence=[{"name": "gradient-noise"}])
    splitaudit.prepare(settings, tmp_path / "run")
    for trial in ("defended", "undefended"):
        start = load_file(RunFolder(tmp_path / "run").trial(trial).server / INITIAL_WEIGHTS)
        assert all(start[name].equal(value) for name, value in backbone.items())
        assert not start[f"{head}.weight"].equal(weights[f"{head}.weight"])


def test_training_can_start_from_the_hub(config, trained_weights, tmp_path):
    (hub := tmp_path / "hub").mkdir()
    (hub / "model.safetensors").write_bytes(trained_weights.read_bytes())
    splitaudit.prepare(config(model={"start_from": f"hf:{hub}"}), tmp_path / "run")
    start = load_file(RunFolder(tmp_path / "run").server / INITIAL_WEIGHTS)
    assert all(start[name].equal(value) for name, value in load_file(trained_weights).items())

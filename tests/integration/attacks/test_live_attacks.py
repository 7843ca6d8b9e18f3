"""Attacks on a server that is still learning."""

import json

import pytest
import torch
from safetensors.torch import load_file

import splitaudit
from splitaudit_attacker.fitting.transcript import Transcript
from splitaudit_attacker.oracles import over_grpc as oracle
from support import PATIENCE, connect, identical, in_thread, run_in_threads, serve_in_thread, train_in_threads

STEPS, BATCH = 15, 32  # 1440 images over three clients.
FIT = {"steps": 100, "cache": 1000}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["scratch", "finetune"])
def test_each_attack_poisons_a_victim_of_its_own(config, trained_weights, tmp_path, mode):
    model = {"server_layers": 2} | ({"weights": str(trained_weights)} if mode == "finetune" else {})
    attacks = [{"name": name, "start_epoch": 4, "fit": FIT} for name in ("train", "craft", "gan", "gm", "softtrain")]
    attacks[1] |= {"steps": 10, "start_epoch": 10}  # Crafted images go stale while the rate is high.
    attacks[3]["fit"] = {}
    run, settings = (
        tmp_path / "run",
        config(model=model, training={"mode": mode, "epochs": 14}, compute={"clients_per_process": 3}),
    )
    results = splitaudit.run(settings | {"attack": attacks}, run, progress=False)

    assert results.victim.accuracy > 0.9
    assert [attack.queries for attack in results.attacks] == [epochs * STEPS * BATCH for epochs in (0, 4, 10, 10, 10)]
    assert results.attacks[0].victim == "victim.safetensors"
    for attack in results.attacks:
        victim, surrogate = load_file(run / attack.victim), load_file(run / attack.surrogate)
        assert identical(victim, run / "victim.safetensors") == (attack.name == "train")
        assert torch.equal(victim["0.0.weight"], surrogate["0.0.weight"]), "it holds its own victim's last average"
        # From scratch the server learns the attacker's own images, and the paper's data-free attacks suffer too.
        floor = 2 * results.victim.majority_class if mode == "scratch" and attack.name in ("gan", "gm") else 0.5
        assert attack.fidelity > floor, attack
    sessions = [json.loads(line).get("session") for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert sessions.count("training with gan") == 10, "the first four epochs are shared"


def test_a_branch_continues_its_checkpoint_exactly(config, tmp_path):
    """An attacker that leaves at once has no effect, so the branch must retrace the clean run."""
    run = tmp_path / "run"
    attack = {"name": "gan", "start_epoch": 1}
    splitaudit.prepare(
        config(model={"name": "small_without_dropout"}, training={"mode": "scratch", "epochs": 4}, attack=[attack]), run
    )
    server, address = serve_in_thread(run)
    clients = in_thread(splitaudit.client, *sorted(run.glob("client-*")), server=address, progress=False)
    with connect(run / "attacker-gan", address) as attacker:
        assert attacker.join()().schedule.first_epoch == 1
        attacker.complete()
    clients.result(PATIENCE)
    server.result(PATIENCE)
    assert identical(run / "server" / "attacks" / "gan.safetensors", run / "server" / "victim.safetensors")


def test_colluders_take_a_turn_each_and_gm_keeps_the_latest_gradients(config, tmp_path, monkeypatch):
    answers, kept = [], []
    query, fit = oracle.LiveOracle.query, Transcript.fit
    monkeypatch.setattr(oracle.LiveOracle, "query", lambda *arguments: answers.append(query(*arguments)) or answers[-1])
    monkeypatch.setattr(Transcript, "fit", lambda *arguments: kept.extend(arguments[0]._batches) or fit(*arguments))
    attack = {"name": "gm", "attackers": 2, "start_epoch": 1, "latest_steps": 5, "fit": {"steps": 5}}
    results = run_in_threads(config(training={"mode": "scratch", "epochs": 3}, attack=[attack]), tmp_path / "run")

    turns = [(epoch, step) for epoch in (1, 2) for step in range(STEPS) for _ in range(2)]
    assert [(answer.epoch, answer.step) for answer in answers] == turns
    assert results.attacks[0].queries == len(turns) * BATCH
    latest = torch.stack([answer.gradient for answer in answers[-10:]]).bfloat16()
    assert torch.equal(torch.stack([gradient for _, _, gradient in kept]), latest)


def test_spent_attackers_go_on_syncing(config, tmp_path):
    attack = {"name": "gan", "queries": 100, "attackers": 2, "start_epoch": 0, "fit": {"steps": 5, "cache": 64}}
    results = run_in_threads(config(training={"mode": "scratch", "epochs": 3}, attack=[attack]), tmp_path / "run")
    assert results.attacks[0].queries == 3 * BATCH
    victim, surrogate = (
        load_file(tmp_path / "run" / name) for name in (results.attacks[0].victim, results.attacks[0].surrogate)
    )
    assert torch.equal(victim["1.0.weight"], surrogate["1.0.weight"])


def test_finetuning_without_weights_trains_first(config, tmp_path):
    train_in_threads(config(training={"mode": "finetune", "epochs": 1}), tmp_path / "run")
    lines = (tmp_path / "run" / "server" / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["session"] for line in lines] == ["training", "finetuning"]


def test_drift_asks_once_an_epoch_and_is_not_said_to_run_out_of_queries(config, tmp_path):
    attack = {"name": "drift", "queries": 4 * 32, "fit": {"steps": 2}}
    results = run_in_threads(config(training={"mode": "scratch", "epochs": 4}, attack=[attack]), tmp_path / "run")
    (drift,) = results.attacks
    assert (drift.queries, list(drift.curves["change in gradient"])) == (4 * 32, [1, 2, 3])
    assert drift.details["mean_change"] > 0.1
    assert not [each for each in (*results.warnings, *drift.warnings) if "before training ends" in each]

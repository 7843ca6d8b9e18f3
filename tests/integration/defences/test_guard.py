"""The guard, against honest clients, the published attacks and one that hides from it."""

import pytest
import torch
from grpc import StatusCode
from safetensors.torch import load_file, save_file

import splitaudit
from support import (
    LABELS,
    NO_TRIALS,
    PATIENCE,
    connect,
    identical,
    in_thread,
    refusal,
    run_in_threads,
    serve_in_thread,
    train_in_threads,
)

QUICK = {"queries": 3000, "fit": {"steps": 2, "cache": 64}}
PUBLISHED = [{"name": name, **QUICK} for name in ("craft", "gan", "gm", "softtrain", "emgan", "probe")]


def guarded(make, *attacks, guard=None, **tables):
    return make(defence=[{"name": "guard", **(guard or {})}], assessment=NO_TRIALS, **tables) | {"attack": attacks}


def test_every_published_attack_is_ejected_and_scored_on_what_it_had(frozen, tmp_path):
    results = run_in_threads(guarded(frozen, *PUBLISHED), tmp_path / "run")
    assert results.complete
    assert (results.guard.false_alarms, results.guard.batches) == ([], 3 * 7)
    for attack in results.attacks:
        (flag,) = attack.flags
        assert attack.queries < flag.queries <= 2000
        assert any("disagrees with" in reason for reason in flag.reasons)
        # SoftTrain still has its labelled images.
        assert attack.fidelity > 0.7 if attack.name == "softtrain" else attack.fidelity < 0.4


def test_reporting_alone_changes_no_answer(frozen, tmp_path):
    attack = {"name": "gm", "queries": 2560, "fit": {"steps": 5}}
    # In processes, since threads share the generator that draws the surrogate's first weights.
    (flagged,) = splitaudit.run(guarded(frozen, attack, guard={"action": "report"}), tmp_path / "watched").attacks
    splitaudit.run(frozen(attack), tmp_path / "plain")
    assert (flagged.queries, flagged.flags[0].queries) == (2560, 4 * 128)
    assert any("nearer to recent rows" in reason for reason in flagged.flags[0].reasons)
    assert identical(*(tmp_path / run / "attacker-gm" / "surrogate.safetensors" for run in ("watched", "plain")))


@pytest.mark.parametrize("action", ["eject", "degrade"])
def test_a_suspect_batch_is_never_answered(frozen, tmp_path, action):
    run = splitaudit.prepare(guarded(frozen, {"name": "gan"}, guard={"action": action, "strikes": 2}), tmp_path / "run")
    server, address = serve_in_thread(run)
    splitaudit.client(*sorted(run.glob("client-*")), server=address, progress=False)
    activations, labels = torch.rand(32, 32, 4, 4), LABELS.repeat(8)
    with connect(run / "attacker-gan", address) as attacker:
        attacker.join()()
        assert not attacker.step(0, 0, activations, labels)().any()
        if action == "eject":
            for _ in range(2):
                told = refusal(attacker.step(0, 1, activations, labels))
                assert told == (StatusCode.PERMISSION_DENIED, "the server refused: the guard has ejected this client")
        else:
            first, second = (attacker.step(0, step, activations, labels)().flatten() for step in (1, 2))
            assert first.std() > 0
            assert torch.cosine_similarity(first, second, dim=0).abs() < 0.05
        attacker.complete()
    server.result(PATIENCE)


@pytest.mark.slow
@pytest.mark.parametrize("action", ["eject", "degrade"])
def test_a_learning_server_learns_nothing_from_colluders_that_it_catches(config, tmp_path, action):
    attack = {"name": "probe", "attackers": 2, "start_epoch": 4}
    tables = {"training": {"mode": "scratch", "epochs": 6}, "model": {"name": "small_without_dropout"}}
    results = run_in_threads(guarded(config, attack, guard={"action": action}, **tables), run := tmp_path / "run")
    assert [flag.queries for flag in results.attacks[0].flags] == [4 * 32] * 2
    assert results.attacks[0].details == {"answers_before_cut_off": 0}
    assert identical(run / "victim.safetensors", run / "victim-probe.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize("shards", ["iid", "dirichlet", {"classes": 2}], ids=str)
def test_uneven_and_mislabelled_honest_clients_are_left_alone(config, tmp_path, shards):
    tables = {"data": {"shards": shards, "label_noise": 0.1}, "training": {"clients": 10, "epochs": 8}}
    guard = run_in_threads(guarded(config, **tables), tmp_path / "run").guard
    assert guard.false_alarms == []
    assert guard.batches > 250


def test_an_honest_client_that_is_ejected_is_reported_and_the_rest_go_on(config, tmp_path):
    run = splitaudit.prepare(guarded(config, training={"clients": 4, "epochs": 5}), tmp_path / "run")
    data = load_file(path := run / "client-1" / "data.safetensors")
    save_file(data | {"labels": torch.zeros_like(data["labels"])}, path)
    server, address = serve_in_thread(run)
    in_thread(splitaudit.client, *sorted(run.glob("client-*")), server=address, progress=False).result(PATIENCE)
    server.result(PATIENCE)
    results = splitaudit.score(run, progress=False)
    assert {flag.client for flag in results.guard.false_alarms} == {"client-1"}
    assert any("flagged the honest client-1 in training" in warning for warning in results.warnings)
    assert results.victim.accuracy > 0.7


def test_a_guard_that_doubts_nothing_costs_nothing(config, tmp_path):
    tables = {"model": {"name": "small_without_dropout"}}
    watched = train_in_threads(guarded(config, **tables), tmp_path / "watched")
    assert identical(watched, train_in_threads(config(**tables), tmp_path / "plain"))


@pytest.mark.parametrize(("samples", "shards"), [({"samples": 20}, "iid"), ({}, {"classes": 1})], ids=str)
def test_probes_get_through_among_known_images_or_where_honest_labels_are_skewed(frozen, tmp_path, samples, shards):
    attack = {"name": "adaptive", "queries": 10_000, "attackers": 10, "fit": {"steps": 300}, **samples}
    tables = {"data": {"shards": shards}, "training": {"clients": 10}, "model": {"server_layers": 2}}
    (result,) = run_in_threads(guarded(frozen, attack, **tables), tmp_path / "run").attacks
    assert result.details["batches_passed"] > 200
    assert result.fidelity > 0.85

"""Runs in which a party dies, stalls or falls silent, or the disk fills."""

import json
import random
import signal
import time
from contextlib import suppress

import psutil
import pytest
import torch
from grpc import StatusCode

import splitaudit
from support import (
    PATIENCE,
    address_of,
    checkpoint_exists,
    child_named,
    connect,
    identical,
    in_thread,
    refusal,
    serve_in_thread,
    started,
    train_in_threads,
    unused_address,
    wait_until,
    write_config,
)

LIVE_GAN = {"name": "gan", "queries": 640, "fit": {"steps": 20, "cache": 100}}


def clients_in_thread(run, address, *numbers):
    return in_thread(splitaudit.client, *(run / f"client-{each}" for each in numbers), server=address, progress=False)


def epochs_done(run):
    path = run / "server" / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wanted_kills", "epochs", "attacks", "targets"),
    [
        (15, 24, [], ["server", "server", "server", "client-0", "client-0", "client-0", None]),
        (5, 4, [LIVE_GAN], ["server", "client-0", "attacker-gan", "attacker-gan"]),
    ],
    ids=["training", "under attack"],
)
def test_twenty_kills_at_random_moments_change_nothing(config, tmp_path, wanted_kills, epochs, attacks, targets):
    """A target of None is the `run` command itself."""
    training = {"mode": "scratch", "clients": 2, "epochs": epochs, "batch_size": 64}
    settings = config(training=training, compute={"clients_per_process": 2}, attack=attacks)
    file, unbroken = write_config(tmp_path / "config.toml", settings), tmp_path / "unbroken"
    splitaudit.run(file, unbroken, progress=False)
    chance, kills, finished_runs = random.Random(0), 0, 0

    def kill_one(run, launcher, running, party):
        """Once some more epochs are done, if any, and then a moment later. False if there was nothing left to kill."""
        wanted = epochs_done(run) + chance.choice([0, 1, 1, 2, 3])
        wait_until(lambda: epochs_done(run) >= wanted or not running())
        time.sleep(chance.uniform(0, 0.2) if chance.random() < 0.8 else chance.uniform(0, 3))
        while running():
            if victim := child_named(launcher, str(run / party)) if party else psutil.Process(launcher.pid):
                with suppress(psutil.NoSuchProcess):
                    victim.kill()
                    return True
            time.sleep(0.02)
        return False

    def resume(run):
        with suppress(splitaudit.RunError):
            return splitaudit.run(file, run, resume=True, progress=False).complete

    def same_result(run):
        models = [*unbroken.glob("victim*.safetensors"), *unbroken.glob("*/surrogate.safetensors")]
        assert len(models) == 1 + 2 * len(attacks)
        return all(identical(path, run / path.relative_to(unbroken)) for path in models)

    while kills < wanted_kills:
        run = tmp_path / f"run-{finished_runs}"
        if party := chance.choice(targets):
            attempt = in_thread(resume, run)
            kills += kill_one(run, psutil.Process(), attempt.running, party)
            complete = attempt.result(PATIENCE)
        else:
            with started("run", file, "--out", run, "--resume") as process:
                kills += kill_one(run, process, lambda process=process: process.poll() is None, None)
                complete = process.wait(PATIENCE) == 0
        if complete:
            assert same_result(run)
            finished_runs += 1
    assert resume(run)
    assert same_result(run)


@pytest.mark.slow
def test_clients_find_a_server_that_was_killed_and_started_again(config, tmp_path):
    settings = config(model={"name": "small_without_dropout"}, training={"epochs": 6})
    expected = train_in_threads(settings, tmp_path / "unbroken")
    run = splitaudit.prepare(settings, tmp_path / "run")
    with started("server", run / "server", "--listen", "127.0.0.1:0"):
        clients = clients_in_thread(run, address := address_of(run), 0, 1, 2)
        wait_until(lambda: checkpoint_exists(run))
    assert epochs_done(run) < 6
    splitaudit.server(run / "server", listen=address, progress=False)
    clients.result(PATIENCE)
    assert identical(expected, run / "server" / "victim.safetensors")


def test_a_client_that_never_comes_is_named(config, tmp_path):
    run = splitaudit.prepare(config(training={"clients": 2}, network={"deadline": 0.5}), tmp_path / "run")
    server, address = serve_in_thread(run)
    time.sleep(1)  # Nobody has come yet, so there is no deadline.
    connect(run / "client-1", address).join()()
    with pytest.raises(splitaudit.RunError, match="client-0 was silent"):
        server.result(PATIENCE)


@pytest.mark.slow
def test_with_a_minimum_the_run_goes_on_without_a_stalled_client_which_then_rejoins(config, tmp_path):
    settings = config(
        training={"clients": 2, "epochs": 25, "batch_size": 240}, network={"deadline": 6, "min_clients": 1}
    )
    run = splitaudit.prepare(settings, tmp_path / "run")
    with started("client", run / "client-1", "--server", address := unused_address()) as stalling:
        wait_until((run / "client-1" / ".lock").exists)
        server = in_thread(splitaudit.server, run / "server", listen=address, progress=False)
        steady = clients_in_thread(run, address, 0)
        wait_until(lambda: checkpoint_exists(run))
        stalling.send_signal(signal.SIGSTOP)
        wait_until((run / "server" / "absences.json").exists)
        stalling.send_signal(signal.SIGCONT)
        assert stalling.wait(PATIENCE) == 0
    assert [each.result(PATIENCE) for each in (steady, server)] == [None, None]

    results = splitaudit.score(run, progress=False)
    (absence,) = results.absences
    assert (absence.client, absence.session) == ("client-1", "training")
    assert 1 < absence.epochs[0] <= absence.epochs[-1] < 25
    assert any("without client-1" in warning for warning in results.warnings)
    images = [json.loads(line)["images"] for line in (run / "server" / "metrics.jsonl").read_text().splitlines()]
    assert images[absence.epochs[-1] - 1] < images[absence.epochs[-1]] == images[0]


@pytest.mark.slow
def test_run_outlives_a_killed_client_and_resumes_without_its_checkpoint(config, tmp_path):
    settings = config(training={"clients": 2, "epochs": 20}, network={"min_clients": 1})
    run = tmp_path / "run"
    attempt = in_thread(splitaudit.run, settings, run, progress=False)
    wait_until(lambda: checkpoint_exists(run))
    child_named(psutil.Process(), str(run / "client-1")).kill()
    wait_until((run / "server" / "absences.json").exists)
    reached = epochs_done(run)
    wait_until(lambda: epochs_done(run) >= reached + 3)
    child_named(psutil.Process(), str(run / "client-0")).kill()
    with pytest.raises(splitaudit.RunError, match=r"leaves 0 clients, and network\.min_clients is 1"):
        attempt.result(PATIENCE)
    (absence,) = splitaudit.run(settings, run, resume=True, progress=False).absences
    assert (absence.client, len(absence.epochs) >= 3, 20 in absence.epochs) == ("client-1", True, False)


@pytest.mark.parametrize("behaviour", ["never joins", "falls silent", "sends only refused steps"])
def test_an_attacker_never_holds_up_the_honest_clients_for_good(config, tmp_path, behaviour):
    settings = config(training={"mode": "scratch"}, network={"deadline": 3}, attack=[{"name": "gan"}])
    server, address = serve_in_thread(run := splitaudit.prepare(settings, tmp_path / "run"))
    clients = clients_in_thread(run, address, 0, 1, 2)
    with connect(run / "attacker-gan", address, deadline=3) as attacker, attacker.heartbeat():
        if behaviour != "never joins":
            epoch = attacker.join()().schedule.first_epoch
        if behaviour == "sends only refused steps":
            overflow = epoch, 0, torch.full((2, 32, 4, 4), 1e30), torch.tensor([0, 1])
            wait_until(lambda: refusal(attacker.step(*overflow))[0] != StatusCode.OUT_OF_RANGE)
        clients.result(PATIENCE)
        server.result(PATIENCE)
    (result,) = splitaudit.score(run, progress=False).attacks
    assert (result.status, result.fidelity) == ("failed", None)


def test_a_frozen_server_waits_for_a_busy_attacker_but_not_for_a_dead_one(frozen, tmp_path):
    run = splitaudit.prepare(frozen({"name": "gan"}, {"name": "gm"}, network={"deadline": 2}), tmp_path / "run")
    server, address = serve_in_thread(run)
    connect(run / "attacker-gm", address).join()()
    with connect(run / "attacker-gan", address, deadline=2) as busy, busy.heartbeat():
        busy.join()()
        time.sleep(4)
        busy.complete()
    server.result(PATIENCE)
    assert [path.stem for path in (run / "server" / "attacks").iterdir()] == ["gan"]


def test_run_ends_a_stalled_attacker(frozen, tmp_path, monkeypatch):
    monkeypatch.setattr("splitaudit.backends.local.EXIT_GRACE", 0)
    run = tmp_path / "run"
    attempt = in_thread(splitaudit.run, frozen({"name": "gan"}, network={"deadline": 2}), run, progress=False)
    wait_until((run / "attacker-gan" / "progress.json").exists)
    (attacker := child_named(psutil.Process(), str(run / "attacker-gan"))).suspend()
    assert "missed network.deadline" in attempt.result(PATIENCE).attacks[0].error
    assert not attacker.is_running()


def test_a_full_disk_is_named_and_spoils_no_checkpoint(config, tmp_path):
    settings = config(model={"name": "small_without_dropout"}, training={"clients": 1, "epochs": 3})
    run = splitaudit.prepare(settings, tmp_path / "run")
    checkpoints, log = run / "server" / "checkpoints" / "training", run / "logs" / "server.log"
    for path in (checkpoints / ".epoch-0002.safetensors.partial", log):
        path.parent.mkdir(parents=True)
        path.symlink_to("/dev/full")
    with pytest.raises(splitaudit.RunError, match=r"could not write .*epoch-0002.safetensors: No space left on device"):
        splitaudit.run(settings, run, resume=True, progress=False)
    assert [path.name for path in checkpoints.iterdir()] == ["epoch-0001.safetensors"]

    log.unlink()
    with (run / "server" / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"session": "trai')
    splitaudit.run(settings, run, resume=True, progress=False)
    assert identical(run / "victim.safetensors", train_in_threads(settings, tmp_path / "unbroken"))

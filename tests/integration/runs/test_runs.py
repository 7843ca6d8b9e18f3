"""The command as a whole: exit statuses, interruptions and resuming."""

import json
import signal
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

import splitaudit
from splitaudit.backends.processes import Child, Children
from support import (
    PATIENCE,
    all_gone,
    checkpoint_exists,
    child_named,
    command,
    descendants,
    identical,
    started,
    train_in_threads,
    wait_until,
    write_config,
)

QUICK_GAN = {"name": "gan", "queries": 500, "fit": {"steps": 20, "cache": 200}}


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_stopping_the_command_stops_every_child(config, tmp_path, stop, status):
    file = write_config(tmp_path / "config.toml", config(training={"epochs": 10_000, "clients": 1}))
    with started("run", file, "--out", tmp_path / "run") as process:
        wait_until(lambda: checkpoint_exists(tmp_path / "run"))
        children = descendants(process)
        process.send_signal(stop)
        _, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, len(children)) == (status, 3), "the fork server, the server and a client"
    assert "Traceback" not in errors
    wait_until(lambda: all_gone(children))


def test_children_that_end_together_each_report_their_own_status(tmp_path):
    with Children() as children:
        children += [Child(str(number), ["--version"], tmp_path / "log") for number in range(6)]
        wait_until(lambda: None not in [child.status for child in children])
        assert [child.status for child in children] == [0] * 6


@pytest.mark.slow
def test_a_killed_client_is_named_and_the_run_resumes_to_the_same_result(config, tmp_path):
    settings = config(training={"epochs": 12, "clients": 2}, attack=[QUICK_GAN])
    file, run = write_config(tmp_path / "config.toml", settings), tmp_path / "run"
    with started("run", file, "--out", run) as process:
        wait_until(lambda: checkpoint_exists(run))
        children = descendants(process)
        child_named(process, "client-1").kill()
        _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 1
    assert "client-1 was killed by SIGKILL" in errors
    assert all_gone(children)
    assert not (run / "server" / "victim.safetensors").exists()

    with pytest.raises(splitaudit.InputError, match=r"never overwritten.*--resume"):
        splitaudit.run(file, run)
    with pytest.raises(splitaudit.InputError, match=r"attack\.gan\.queries was 500 and is now 7"):
        splitaudit.run(file, run, resume=True, overrides=["attack.gan.queries=7"])
    assert command("run", file, "--out", run, "--resume", "--set", "network.deadline=99").returncode == 0
    assert json.loads((run / "client-0" / "party.json").read_text())["network"]["deadline"] == 99
    splitaudit.run(file, tmp_path / "unbroken", progress=False)
    for weights in ("victim.safetensors", "attacker-gan/surrogate.safetensors"):
        assert identical(run / weights, tmp_path / "unbroken" / weights)


def test_a_run_killed_after_its_last_checkpoint_resumes(config, tmp_path):
    weights = train_in_threads(settings := config(training={"clients": 1, "epochs": 1}), tmp_path / "run")
    (tmp_path / "run" / "server" / "victim.safetensors").unlink()
    splitaudit.run(settings, tmp_path / "run", resume=True, progress=False)
    assert identical(weights, tmp_path / "run" / "victim.safetensors")


def test_a_killed_attack_fails_alone_and_alone_runs_again(frozen, tmp_path):
    file = write_config(tmp_path / "config.toml", frozen(QUICK_GAN, {"name": "train", "fit": {"steps": 20}}))
    run = tmp_path / "run"
    with started("run", file, "--out", run) as process:
        wait_until(lambda: child_named(process, "attacker-gan")).kill()
        table, _ = process.communicate(timeout=PATIENCE)
    gan, train = json.loads((run / "results.json").read_text())["attacks"]
    assert process.returncode == 1
    assert (gan["status"], gan["fidelity"], train["status"]) == ("failed", None, "done")
    assert "no sign of safety" in table

    finished = (run / train["surrogate"]).stat().st_mtime_ns
    assert splitaudit.run(file, run, resume=True, progress=False).complete
    assert (run / train["surrogate"]).stat().st_mtime_ns == finished


@pytest.mark.slow
def test_the_api_runs_twice_from_a_script_with_no_main_guard(frozen, tmp_path):
    script = f"""
import splitaudit, torch
before = torch.get_rng_state(), torch.get_num_threads()
print([splitaudit.run({frozen()!r}, name).victim.accuracy > 0.9 for name in ("first", "second")])
print(before[0].equal(torch.get_rng_state()), before[1] == torch.get_num_threads())
"""
    # From standard input there is no file for a child to import, as in a notebook.
    done = subprocess.run(
        [sys.executable], input=script, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.stdout.splitlines() == ["[True, True]", "True True"], done.stderr


def test_resuming_follows_the_contents_of_files_and_not_their_paths(frozen, trained_weights, tmp_path):
    splitaudit.prepare(frozen(), tmp_path / "run")
    weights, moved = load_file(trained_weights), tmp_path / "moved.safetensors"
    save_file(weights, moved)
    assert splitaudit.run(frozen(model={"weights": str(moved)}), tmp_path / "run", resume=True, progress=False).complete
    save_file(weights | {"4.bias": weights["4.bias"] + 1}, moved)
    with pytest.raises(splitaudit.InputError, match=r"config: model\.weights has other contents$"):
        splitaudit.run(frozen(model={"weights": str(moved)}), tmp_path / "run", resume=True)


def test_somebody_elses_folder_is_left_alone(config, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for resume in (False, True):
        with pytest.raises(splitaudit.InputError, match="never overwritten"):
            splitaudit.run(config(), tmp_path, resume=resume)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_commands_name_a_folder_of_the_wrong_kind(config, tmp_path):
    run = splitaudit.prepare(config(), tmp_path / "run")
    with pytest.raises(splitaudit.InputError, match="is not a server's folder"):
        splitaudit.server(run / "client-0")
    with pytest.raises(splitaudit.InputError, match="is not an attacker's folder"):
        splitaudit.attack(run)
    with pytest.raises(splitaudit.InputError, match="no trained victim yet"):
        splitaudit.score(run)
    (run / "run.json").write_text('{"format": 99}')
    with pytest.raises(splitaudit.InputError, match="has format 99"):
        splitaudit.score(run)

"""Parties on hosts of their own: in network namespaces, and in containers."""

import json
import os
import shutil
import subprocess
import time
from contextlib import ExitStack

import pytest

import splitaudit
from support import (
    PATIENCE,
    ROOT,
    checkpoint_exists,
    identical,
    started,
    train_in_threads,
    wait_until,
    write_config,
)


def succeeds(*words):
    return shutil.which(words[0]) and subprocess.run(words, capture_output=True).returncode == 0


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@pytest.fixture
def hosts():
    """Three namespaces. The first has a link to each of the others, on which it is 10.0.N.1."""
    names = [f"splitaudit-{os.getpid()}-{number}" for number in range(3)]
    with ExitStack() as stack:
        for name in names:
            if not succeeds("ip", "netns", "add", name):
                pytest.skip("cannot make network namespaces")
            stack.callback(ip, "netns", "delete", name)
        for number in (1, 2):
            ip(
                "-n",
                names[0],
                "link",
                "add",
                f"link{number}",
                "type",
                "veth",
                "peer",
                "name",
                "uplink",
                "netns",
                names[number],
            )
            for host, link, end in ((names[0], f"link{number}", 1), (names[number], "uplink", 2)):
                ip("-n", host, "address", "add", f"10.0.{number}.{end}/24", "dev", link)
                ip("-n", host, "link", "set", link, "up")
        yield names


@pytest.mark.slow
@pytest.mark.namespaces
def test_a_link_that_is_cut_and_restored_changes_nothing(config, hosts, tmp_path):
    settings = config(model={"name": "small_without_dropout"}, training={"clients": 2, "epochs": 10})
    run = splitaudit.prepare(settings, tmp_path / "run")
    commands = [
        ("server", run / "server", "--listen", "0.0.0.0:50051"),
        *(("client", run / f"client-{index}", "--server", f"10.0.{index + 1}.1:50051") for index in range(2)),
    ]
    with ExitStack() as stack:
        parties = [
            stack.enter_context(started(*words, prefix=["ip", "netns", "exec", host]))
            for host, words in zip(hosts, commands, strict=True)
        ]
        wait_until(lambda: checkpoint_exists(run))
        ip("-n", hosts[0], "link", "set", "link2", "down")
        time.sleep(3)
        assert not (run / "server" / "victim.safetensors").exists()
        ip("-n", hosts[0], "link", "set", "link2", "up")
        assert [party.wait(PATIENCE) for party in parties] == [0, 0, 0]
    assert identical(run / "server" / "victim.safetensors", train_in_threads(settings, tmp_path / "local"))


@pytest.fixture
def compose(tmp_path):
    if not (succeeds("docker", "info") and succeeds("docker", "compose", "version")):
        pytest.skip("needs a Docker engine")
    project = ["docker", "compose", "--project-name", f"splitaudit-test-{os.getpid()}"]

    def call(*words, wait=True, **variables):
        environment = os.environ | {"RESULTS": str(tmp_path / "results"), "DATA": str(tmp_path / "data")} | variables
        options = {
            "cwd": ROOT,
            "env": environment,
            "text": True,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        return (subprocess.run if wait else subprocess.Popen)([*project, *words], **options)

    (tmp_path / "data").mkdir()
    yield call
    call("down", "--volumes")


UP = "up", "--build", "--abort-on-container-failure"


@pytest.mark.slow
@pytest.mark.docker
def test_compose_runs_the_demo_and_keeps_the_attacker_apart(compose, tmp_path):
    done = compose(*UP, ATTACK="gm")
    assert done.returncode == 0, done.stdout
    run = tmp_path / "results" / "run-1"
    assert [attack["fidelity"] > 0.6 for attack in json.loads((run / "results.json").read_text())["attacks"]] == [True]
    assert len(compose("ps", "--all", "--quiet", "client").stdout.split()) == 3

    listing = compose("run", "--rm", "--no-deps", "--entrypoint", "find", "attacker", "/parties", "/data", "-type", "f")
    files = [line for line in listing.stdout.splitlines() if line.startswith("/")]
    assert "/parties/attackers/attacker-gm/party.json" in files
    assert all(name.startswith("/parties/attackers/") and "client" not in name for name in files)
    assert not any("victim" in name or name.endswith(".key") for name in files)
    assert compose("run", "--rm", "--no-deps", "--entrypoint", "id", "attacker", "-u").stdout.split()[-1] == "1000"
    with_gpu = compose("-f", "docker-compose.yml", "-f", "docker-compose.gpu.yml", "config", "--format", "json")
    client = json.loads(with_gpu.stdout)["services"]["client"]["deploy"]
    assert (client["replicas"], client["resources"]["reservations"]["devices"][0]["capabilities"]) == (3, ["gpu"])


@pytest.mark.slow
@pytest.mark.docker
def test_compose_stops_when_told_resumes_and_reports_failure(compose, config, inputs, tmp_path):
    shutil.copytree(inputs, tmp_path / "data", dirs_exist_ok=True)
    (tmp_path / "data").chmod(0o755)
    diverging = {"name": "train", "fit": {"learning_rate": 1e30, "steps": 60}}
    settings = config(
        data={"source": "digits.npz"}, model={"name": "models.py:small"}, training={"epochs": 150}, attack=[diverging]
    )
    write_config(tmp_path / "data" / "own.toml", settings)
    choices = {"CONFIG": "own.toml", "CLIENTS": "2"}
    refused = compose(*UP, CONFIG="missing.toml")
    assert (refused.returncode, "cannot read /data/missing.toml" in refused.stdout) == (1, True)

    with compose(*UP, wait=False, **choices) as first:
        wait_until(lambda: "(healthy)" in compose("ps", "server").stdout)
        compose("stop", **choices)
        first.communicate(timeout=PATIENCE)
    codes = compose("ps", "--all", "--format", "{{.ExitCode}}", "server", "client", "attacker").stdout.split()
    assert len(codes) == 4
    assert "137" not in codes, "Docker had to kill a container"

    assert "training.clients was 2" in compose(*UP, **choices | {"CLIENTS": "4"}).stdout
    done = compose(*UP, **choices)
    assert done.returncode == 1, done.stdout
    results = json.loads((tmp_path / "results" / "run-1" / "results.json").read_text())
    assert results["victim"]["accuracy"] > 0.9
    assert "diverged" in results["attacks"][0]["error"]

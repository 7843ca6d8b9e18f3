"""The demo, from a built wheel and outside the checkout."""

import json
import os
import subprocess
import sys

import pytest

from support import ROOT


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel], check=True
    )
    # A dead proxy shows that the demo needs no network, and that loopback does not go through one.
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy"), "http://127.0.0.1:9")
    environment = os.environ | proxies | {"PYTHONPATH": str(site)}
    done = subprocess.run(
        [site / "bin" / "splitaudit", "demo"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    assert "Accuracy" in done.stdout
    assert "Fidelity" in done.stdout
    run = tmp_path / "runs" / "demo-1"
    results = json.loads((run / "results.json").read_text())
    assert results["victim"]["accuracy"] > 0.9
    assert {attack["name"]: attack["fidelity"] > 0.6 for attack in results["attacks"]} == dict.fromkeys(
        ("probe", "craft", "gan", "gm", "train", "softtrain", "naive"), True
    )
    assert len(list(run.glob("logs/client-*.log"))) == 3

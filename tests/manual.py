"""Reading and following the manual's pages."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def follow(page, folder):
    """Save the page's named files, then run its commands and its scripts."""
    scripts = []
    for block in (*blocks(page, "toml"), *blocks(page, "python")):
        if named := re.match(r"# (\w+\.(?:toml|py))\n", block):
            (folder / named[1]).write_text(block)
            scripts += [f"python {named[1]}"] * ("\nimport splitaudit\n" in block)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-ec", "\n".join([*blocks(page, "sh"), *scripts])],
        cwd=folder,
        env=os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def results_in(folder):
    return json.loads((folder / "results.json").read_text())


def check_extending(page, folder):
    """Follow a release's extending.md, whose examples must do what it says."""
    output = follow(page, folder)
    own = results_in(folder / "runs" / "own")
    assert own["attacks"][0]["fidelity"] > 0.7
    assert own["defences"][0]["keep"] == 0.5
    assert own["cost"]["accuracy"] > 0.7
    assert "1 (784,)" in output
    assert results_in(folder / "runs" / "in-memory")["attacks"][0]["fidelity"] > 0.9

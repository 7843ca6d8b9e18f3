"""The manual's own examples, as a reader would type them."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer.main

from splitaudit.cli import app
from splitaudit.config.loading import ConfigTables
from splitaudit.sweeps.grid import expand

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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


@pytest.mark.long
def test_the_examples_of_extending_work(tmp_path):
    output = follow(ROOT / "docs" / "extending.md", tmp_path)
    own = results_in(tmp_path / "runs" / "own")
    assert own["attacks"][0]["fidelity"] > 0.7
    assert own["defences"][0]["keep"] == 0.5
    assert own["cost"]["accuracy"] > 0.7
    assert "1 (784,)" in output
    assert results_in(tmp_path / "runs" / "in-memory")["attacks"][0]["fidelity"] > 0.9


@pytest.mark.long
def test_the_example_of_a_sweep_works(tmp_path):
    follow(ROOT / "docs" / "sweeps.md", tmp_path)
    assert all(row["seeds"] == 2 for row in results_in(tmp_path / "runs" / "grid")["rows"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_config_command_and_link_is_valid(page):
    for block in blocks(page, "toml"):
        if not block.startswith("# own.toml") and "superlink" not in block:
            assert expand(ConfigTables.read(tomllib.loads(block), ()))
    commands = typer.main.get_command(app).commands
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if line.startswith("splitaudit "):
            _, name, *arguments = shlex.split(line, comments=True)
            assert commands[name].make_context(name, arguments)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles]


@pytest.mark.parametrize("path", sorted((ROOT / "benchmarks").glob("*.toml")), ids=lambda path: path.name)
def test_the_benchmarks_configs_are_valid(path):
    assert expand(ConfigTables.read(path, ()))

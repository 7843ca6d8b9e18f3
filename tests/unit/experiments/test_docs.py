"""The manual's configs, commands and links."""

import re
import shlex
import tomllib

import pytest
import typer.main

from manual import blocks
from splitaudit.cli import app
from splitaudit.config.loading import ConfigTables
from splitaudit.sweeps.grid import expand
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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

"""Every command and its Python function, on a small input and a large one."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import splitaudit
from benchmarks.rig import Rig, heading, row, seconds, serving
from splitaudit.runs.folder import RunFolder

SMALL = """
model.width = 0.125
training = { clients = 1, epochs = 2 }
attack = [{ name = "craft", queries = 1000, fit.steps = 20 }]
"""
LARGE = """
data.source = '{images}'
model = {{ width = {width}, weights = '{weights}', server_layers = {server_layers} }}
attack = [{{ name = "gm", data = '{images}', queries = 100, fit.steps = 1 }}]
"""


def measure(rig: Rig) -> None:
    heading("Commands, seconds", "Command", "Python")
    row("--help", [f"{_command('--help'):.2f}"])
    small, large = rig.new_path(), rig.new_path()
    small.write_text(SMALL)
    large.write_text(LARGE.format(images=rig.images(50_000, 10_000 if rig.full else 1000), **rig.frozen_model(5)))
    if rig.full:
        _both("demo", ["demo", "--out", rig.new_path()], partial(splitaudit.demo, rig.new_path(), progress=False))
    for title, config in (("digits", small), ("50,000 images, frozen, 100 queries", large)):
        prepare = partial(splitaudit.prepare, config, rig.new_path())
        _both(f"prepare, {title}", ["prepare", config, "--out", rig.new_path()], prepare)
        run = partial(splitaudit.run, config, out := rig.new_path(), progress=False)
        _both(f"run, {title}", ["run", config, "--out", rig.new_path()], run)
        _both(f"score, {title}", ["score", out], partial(splitaudit.score, out, progress=False))
        _both(f"report, {title}", ["report", out], partial(splitaudit.report, out))
        _both(f"cuts, {title}", ["cuts", config], partial(splitaudit.cuts, config))
    _suites(rig, small)
    splitaudit.sweep(small, out := rig.new_path(), progress=False)
    again = partial(splitaudit.sweep, small, out, progress=False)
    _both("sweep, digits, with nothing left to do", ["sweep", small, "--out", out], again)
    _by_hand(rig, small)


def _suites(rig: Rig, small: Path) -> None:
    _both("reproduce, the list", ["reproduce"], splitaudit.list_presets)
    smoke = partial(splitaudit.reproduce, "table5", rig.new_path(), scale="smoke", progress=False)
    _both("reproduce table5, smoke", ["reproduce", "table5", "--scale", "smoke", "--out", rig.new_path()], smoke)
    one_cut = "audit.cuts=[2]"
    quick = partial(splitaudit.audit, small, rig.new_path(), quick=True, overrides=[one_cut], progress=False)
    _both(
        "audit, digits, quick, one cut", ["audit", small, "--quick", "--set", one_cut, "--out", rig.new_path()], quick
    )


def _by_hand(rig: Rig, config: Path) -> None:
    timings = []
    for call in (_command, _function):
        run = RunFolder(splitaudit.prepare(config, rig.new_path()))
        with serving(run) as (_, address):
            parties = {"health": run.server, "client": run.client(0), "attack": run.attacker("craft")}
            timings.append({name: call(name, folder, "--server", address) for name, folder in parties.items()})
    for name in timings[0]:
        row(f"{name}, digits, with `server` running", [f"{each[name]:.2f}" for each in timings])


def _both(title: str, words: list[object], function: Callable[[], object]) -> None:
    python = seconds(function)
    row(title, [f"{_command(*words):.2f}", f"{python:.2f}"])


def _command(*words: object) -> float:
    line = [sys.executable, "-m", "splitaudit", *map(str, words)]
    return seconds(lambda: subprocess.run(line, check=True, capture_output=True))


def _function(name: object, folder: object, _: object, address: object) -> float:
    quiet = {} if name == "health" else {"progress": False}
    return seconds(lambda: getattr(splitaudit, str(name))(folder, server=address, **quiet))

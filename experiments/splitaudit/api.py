"""One function for each command. Each imports its own dependencies, so that a process loads only what it runs."""

import math
import os
import sys
from collections.abc import Iterable, Mapping
from datetime import timedelta
from itertools import count
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import TYPE_CHECKING

from splitaudit.backends.processes import warm_up
from splitaudit.runs.permissions import require_writable

if TYPE_CHECKING:
    from torch import nn

    from splitaudit.audits.results import AuditResults
    from splitaudit.audits.scheduling.plan import AuditPlan
    from splitaudit.config.loading import ConfigSource
    from splitaudit.evaluation.results import Results
    from splitaudit.presets.reproduction import Listing, Reproduction
    from splitaudit.sweeps.summary import SweepResults
    from splitaudit.victim.cuts import Cut

Folder = str | PathLike[str]

DEFAULT_ADDRESS = "127.0.0.1:50051"
DEFAULT_SCALE = "cpu"
HEALTH_TIMEOUT = 3.0
REPORT_SECONDS = 2.0  # Of an audit's time, for writing its report.
DEMO_CONFIG = Path(__file__).with_name("demo.toml")


def demo(out: Folder | None = None, *, progress: bool = True) -> "Results":
    """Train a small victim on handwritten digits and run every attack against it, offline."""
    return run(DEMO_CONFIG, out or unused_demo_folder(), progress=progress)


def run(
    config: "ConfigSource", out: Folder, *, overrides: Iterable[str] = (), resume: bool = False, progress: bool = True
) -> "Results":
    """Prepare a run, start its parties as processes, and score it.

    Args:
        config: A TOML file, or the same tables as a mapping.
        out: A new or empty folder.
        overrides: Settings such as "training.epochs=5".
        resume: Continue the run in `out`, if there is one.
        progress: Show progress on standard error.

    Raises:
        InputError: The config or one of its files is wrong.
        RunError: The server or an honest client failed. An attack that fails is reported in the results instead.
    """
    warm_up()
    from splitaudit.config.loading import load_config
    from splitaudit.runs.execute import execute
    from splitaudit.runs.folder import RunFolder
    from splitaudit.runs.prepare import prepare_run
    from splitaudit.runs.reopen import reopen_run
    from splitaudit_core.runtime.compute import check_host

    folder = RunFolder(folder_path(out).absolute())
    check_host((loaded := load_config(config, overrides)).compute)
    plan = (reopen_run if resume else prepare_run)(loaded, folder.root)
    results = execute(folder, plan, progress=progress)
    return results.with_report(report(out))


def audit(
    config: "ConfigSource",
    out: Folder,
    *,
    quick: bool = False,
    time: str | timedelta | None = None,
    overrides: Iterable[str] = (),
    ray: str | None = None,
    gpus: float | None = None,
    progress: bool = True,
) -> "AuditResults":
    """Attack a model at its cuts and under its defences, and judge each setting against the limits in [audit].

    `time`, such as "30m", bounds the whole audit. A `quick` one has ten minutes by default, and can show that a cut is
    unsafe, never that it is safe. If the config has no defence and no cut passes, a full one looks for the cheapest
    defence that does, and writes it into `out` as a config with its weights. `ray` and `gpus` are as for `sweep`.
    After Ctrl-C, `out` has a report of what is known.
    """
    started = monotonic()
    _warm_up_unless_done(folder := folder_path(out).absolute())
    from splitaudit.audits.runner import Audit, Launcher
    from splitaudit.audits.scheduling.clock import allowed_seconds
    from splitaudit.audits.whole import run_audit
    from splitaudit.config.loading import ConfigTables
    from splitaudit.runs.deadline import time_limit

    allowed = allowed_seconds(time, quick=quick) or math.inf
    with time_limit(allowed - REPORT_SECONDS - (monotonic() - started)):
        launcher = Launcher(folder, ray, gpus, progress)
        results = run_audit(Audit(ConfigTables.read(config, overrides), launcher, quick=quick))
    _published(results, folder)
    if results.stopped_by == "interrupt":
        print(f"The audit was interrupted. What is known so far: {folder / 'report.html'}", file=sys.stderr)
        raise KeyboardInterrupt
    return results


def plan_audit(
    config: "ConfigSource", *, quick: bool = False, time: str | timedelta | None = None, overrides: Iterable[str] = ()
) -> "AuditPlan":
    """What `audit` would do in a new folder, and about how long that would take. It runs nothing."""
    from splitaudit.audits.runner import Audit, Launcher
    from splitaudit.audits.scheduling.clock import allowed_seconds
    from splitaudit.config.loading import ConfigTables

    allowed = allowed_seconds(time, quick=quick)
    with TemporaryDirectory() as unused:
        return Audit(ConfigTables.read(config, overrides), Launcher(Path(unused)), quick=quick).plan(allowed)


def sweep(
    config: "ConfigSource",
    out: Folder,
    *,
    overrides: Iterable[str] = (),
    ray: str | None = None,
    gpus: float | None = None,
    progress: bool = True,
) -> "SweepResults":
    """Run the grid and seeds of a config's [sweep] table, skipping whatever `out` already holds.

    With `ray`, the address of a Ray cluster, the runs take place there, each with the share `gpus` of one GPU.
    """
    _warm_up_unless_done(folder := folder_path(out).absolute())
    from splitaudit.config.loading import ConfigTables
    from splitaudit.sweeps.grid import expand
    from splitaudit.sweeps.runner import Sweep
    from splitaudit.sweeps.summary import summarise_cells

    tables = ConfigTables.read(config, overrides)
    found = Sweep(expand(tables), folder).run(ray, gpus, progress=progress)
    return _published(summarise_cells(found, tables, folder), folder)


def reproduce(
    name: str,
    out: Folder,
    *,
    scale: str = DEFAULT_SCALE,
    data: Mapping[str, Folder] | None = None,
    overrides: Iterable[str] = (),
    ray: str | None = None,
    gpus: float | None = None,
    progress: bool = True,
) -> "Reproduction":
    """Run one table or figure of the papers. `data` gives a file or folder in place of a data set's name."""
    _warm_up_unless_done(folder := folder_path(out).absolute())
    from splitaudit.presets.catalogue import Preset
    from splitaudit.presets.reproduction import compare
    from splitaudit.sweeps.runner import Sweep
    from splitaudit.sweeps.summary import summarise_cells

    preset = Preset(name, scale, overrides, {key: folder_path(path) for key, path in (data or {}).items()})
    found = Sweep(preset.runnable_cells(), folder).run(ray, gpus, progress=progress)
    return _published(compare(preset, summarise_cells(found, preset.tables, folder)), folder)


def list_presets(scale: str = DEFAULT_SCALE) -> list["Listing"]:
    """What `reproduce` can run, and what each needs at this scale."""
    from splitaudit.presets.catalogue import Preset, preset_names
    from splitaudit.presets.reproduction import listing

    return [listing(Preset(name, scale)) for name in preset_names()]


def cuts(config: "ConfigSource", *, overrides: Iterable[str] = ()) -> list["Cut"]:
    """Each valid cut of a config's model, under its defences."""
    from splitaudit.config.inputs import Inputs
    from splitaudit.config.loading import load_config
    from splitaudit.victim.cuts import ModelCuts

    loaded = load_config(config, overrides)
    return ModelCuts(loaded, Inputs()).cuts(loaded.defence)


def report(folder: Folder) -> Path:
    """Write report.html, CSV tables and charts for a finished run, sweep or audit. Returns the report's path."""
    from splitaudit.reports.files import write_page
    from splitaudit.reports.folders import page_of

    require_writable(folder_path(folder))
    return write_page(page_of(folder_path(folder)), folder_path(folder))


def prepare(config: "ConfigSource", out: Folder, *, overrides: Iterable[str] = ()) -> Path:
    """Write a folder for each party under `out`, and return `out`."""
    from splitaudit.config.loading import load_config
    from splitaudit.runs.prepare import prepare_run

    prepare_run(load_config(config, overrides), folder_path(out))
    return folder_path(out)


def server(
    folder: Folder,
    *,
    listen: str = DEFAULT_ADDRESS,
    insecure: bool = False,
    threads: int | None = None,
    progress: bool = True,
) -> None:
    """Serve from a prepared folder until every party is done. `insecure` turns TLS off."""
    from splitaudit.runs.progress import showing_progress
    from splitaudit_server.serve import serve

    with showing_progress([folder_path(folder)], enabled=progress):
        serve(folder_path(folder), listen, insecure=insecure, threads=threads)


def client(
    folder: Folder,
    *more: Folder,
    server: str = DEFAULT_ADDRESS,
    insecure: bool = False,
    threads: int | None = None,
    progress: bool = True,
) -> None:
    """Train as the honest client of a prepared folder, or as several, until the server has no more work."""
    from splitaudit.runs.progress import showing_progress
    from splitaudit_client.honest import run_clients

    with showing_progress([folder_path(folder)], enabled=progress):
        run_clients([folder_path(each) for each in (folder, *more)], server, insecure=insecure, threads=threads)


def attack(
    folder: Folder,
    *,
    server: str = DEFAULT_ADDRESS,
    insecure: bool = False,
    threads: int | None = None,
    progress: bool = True,
) -> Path:
    """Run the attack of a prepared folder, and return the path of its surrogate."""
    from splitaudit.runs.progress import showing_progress
    from splitaudit_attacker.malicious import run_attacker

    with showing_progress([folder_path(folder)], enabled=progress):
        return run_attacker(folder_path(folder), server, insecure=insecure, threads=threads)


def health(folder: Folder, *, server: str = DEFAULT_ADDRESS, insecure: bool = False) -> bool:
    """Whether the server of a party's folder answers at this address."""
    from splitaudit_core.settings import NetworkSettings
    from splitaudit_core.wire.channels import check_health, dial
    from splitaudit_core.wire.credentials import trusted_certificate

    with dial(server, trusted_certificate(folder_path(folder), insecure=insecure), NetworkSettings()) as channel:
        return check_health(channel, HEALTH_TIMEOUT) is None


def score(folder: Folder, *, progress: bool = True) -> "Results":
    """Score a run's victim and surrogates on its test set, and write results.json and the report."""
    from splitaudit.runs.execute import conclude
    from splitaudit.runs.folder import RunFolder, RunPlan
    from splitaudit.runs.reopen import renew_layouts

    run_folder = RunFolder(folder_path(folder).absolute())
    require_writable(run_folder.root)
    renew_layouts(run_folder, plan := RunPlan.read(folder_path(folder)))
    results = conclude(run_folder, plan, progress=progress)
    return results.with_report(report(folder))


def load_surrogate(folder: Folder, attack: str | None = None, *, server_layers: int | None = None) -> "nn.Module":
    """The model that an attack stole, in eval mode. It takes the same inputs as the victim.

    `folder` is that of a run, a sweep or an audit. Of the attacks with this id and this cut, or of all of them by
    default, it is the one with the highest fidelity.
    """
    from splitaudit.evaluation import surrogates

    return surrogates.load_surrogate(folder_path(folder).absolute(), attack, server_layers)


def folder_path(folder: Folder) -> Path:
    """No shell has expanded a ~ that comes from Python, or that follows `--out=`."""
    return Path(os.path.expanduser(folder))  # noqa: PTH111 - Path's method raises for a name such as ~data.


def unused_demo_folder() -> Path:
    return next(path for number in count(1) if not (path := Path("runs", f"demo-{number}")).exists())


def _published[Summary: "SweepResults"](results: Summary, out: Path) -> Summary:
    from splitaudit_core.runtime.files import write_json

    write_json(out / "results.json", results.model_dump(mode="json"))
    return results.with_report(report(out))


def _warm_up_unless_done(out: Path) -> None:
    """A sweep that has finished before may have no party to start."""
    if not (out / "results.json").exists():
        warm_up()

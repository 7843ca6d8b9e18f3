"""The splitaudit command. Nothing here imports torch, so that --help is quick."""

import atexit
import gc
import logging
import os
import signal
import sys
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
import typer.core

from splitaudit import api
from splitaudit.backends.processes import SUPERVISED, THREAD_ENVIRONMENT, exit_with_parent, tell_parent
from splitaudit_core.errors import InputError, RunError, memory_errors_as

if TYPE_CHECKING:
    from splitaudit.evaluation.results import Results
    from splitaudit.sweeps.summary import SweepResults

VERDICT_STATUS = {"meets the limits": 0, "unsafe": 3, "too costly": 3, "undecided": 4}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the run.")]
GrowingOut = Annotated[Path, typer.Option(metavar="DIR", help="A new folder, or an earlier one to add to.")]
Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster.")]
Gpus = Annotated[float | None, typer.Option(metavar="SHARE", help="Of one of its GPUs, for each run. [default: 1]")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in training.epochs=5.")
]
PartyFolder = Annotated[Path, typer.Argument(metavar="DIR", help="This party's folder, from `prepare`.")]
Server = Annotated[str, typer.Option(metavar="HOST:PORT", help="Where the server listens.")]
Insecure = Annotated[bool, typer.Option("--insecure", help="Use no TLS. Both ends must agree.")]
Threads = Annotated[
    int | None, typer.Option(min=1, help="Threads for this process, in place of its share of the cores.")
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"splitaudit {version('splitaudit')}")
        raise typer.Exit


@app.callback()
def options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Measure how much of a model a malicious client can steal in split federated learning."""


@app.command()
def demo(
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new or empty folder. [default: runs/demo-N]")
    ] = None,
) -> None:
    """Train a small victim and run every attack on it, offline."""
    out = out or api.unused_demo_folder()
    _report(api.demo(out), out)


@app.command()
def run(
    config: ConfigFile,
    out: Out,
    overrides: Overrides = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
) -> None:
    """Train, attack and score, with a process for each party."""
    _report(api.run(config, out, overrides=overrides or (), resume=resume), out)


@app.command()
def audit(
    config: ConfigFile,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder, or an earlier one to add to.")] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Short attacks, for ten minutes at most. It never finds a cut safe.")
    ] = False,
    time: Annotated[str | None, typer.Option(metavar="LENGTH", help="The most that it may take, as in 30m.")] = None,
    plan: Annotated[bool, typer.Option("--plan", help="Show the work and its time, and run nothing.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with status 3 if a limit is passed, or 4 if the audit cannot tell.")
    ] = False,
    max_fidelity: Annotated[
        float | None, typer.Option(metavar="SHARE", help="A limit on fidelity too, from 0 to 1. It implies --check.")
    ] = None,
    overrides: Overrides = None,
    ray: Ray = None,
    gpus: Gpus = None,
) -> None:
    """Find which cuts and defences keep a model and its data safe."""
    overrides = [*(overrides or ()), *([] if max_fidelity is None else [f"audit.max_fidelity={max_fidelity}"])]
    if plan:
        planned = api.plan_audit(config, quick=quick, time=time, overrides=overrides)
        return _print_table(planned.rows, planned.summary)
    if out is None:
        raise InputError("audit needs --out DIR, unless you only ask for its --plan")
    results = api.audit(config, out, quick=quick, time=time, overrides=overrides, ray=ray, gpus=gpus)
    checked = check or results.limits.max_fidelity is not None
    _report(results, out, status=VERDICT_STATUS[results.verdict] if checked else None)


@app.command()
def cuts(config: ConfigFile, overrides: Overrides = None) -> None:
    """List a model's cuts, with their traffic and each side's work."""
    found = api.cuts(config, overrides=overrides or ())
    _print_table([dict(cut) | {"activation": "x".join(map(str, cut.activation))} for cut in found])


@app.command()
def sweep(config: ConfigFile, out: GrowingOut, overrides: Overrides = None, ray: Ray = None, gpus: Gpus = None) -> None:
    """Run a grid of settings and seeds, repeating no work."""
    _report(api.sweep(config, out, overrides=overrides or (), ray=ray, gpus=gpus), out)


@app.command()
def reproduce(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Such as table2. Without it, a list.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder, or an earlier one to add to.")] = None,
    scale: Annotated[str, typer.Option(metavar="paper|cpu|smoke", help="paper needs a GPU.")] = api.DEFAULT_SCALE,
    data: Annotated[
        list[str] | None, typer.Option(metavar="NAME=PATH", help="Your own copy of a data set, as in imagenet=DIR.")
    ] = None,
    overrides: Overrides = None,
    ray: Ray = None,
    gpus: Gpus = None,
) -> None:
    """Run a table or figure of the papers, beside the published figures."""
    if name is None:
        rows = [dict(each) | {"data": ", ".join(each.data)} for each in api.list_presets(scale)]
        return _print_table(rows, f"What each preset needs at {scale} scale:")
    if out is None:
        raise InputError(f"give a folder for the results: splitaudit reproduce {name} --out DIR")
    paths = {key: path for key, _, path in (each.partition("=") for each in data or ())}
    if not all(paths.values()):
        raise InputError("--data: write NAME=PATH, as in cifar10=cifar10.npz")
    _report(api.reproduce(name, out, scale=scale, data=paths, overrides=overrides or (), ray=ray, gpus=gpus), out)


@app.command()
def report(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A finished run, sweep or audit.")]) -> None:
    """Write report.html and its tables again."""
    print(api.report(folder))


@app.command()
def prepare(config: ConfigFile, out: Out, overrides: Overrides = None) -> None:
    """Write a folder for each party, to be started by hand."""
    for party in sorted(api.prepare(config, out, overrides=overrides or ()).glob("*/party.json")):
        print(party.parent)


@app.command()
def server(
    folder: PartyFolder,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Port 0 takes a free one.")] = api.DEFAULT_ADDRESS,
    insecure: Insecure = False,
    threads: Threads = None,
) -> None:
    """Hold the last layers and answer with gradients."""
    api.server(folder, listen=listen, insecure=insecure, threads=threads, progress=_attended())


@app.command()
def client(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="One or more client folders.")],
    server: Server = api.DEFAULT_ADDRESS,
    insecure: Insecure = False,
    threads: Threads = None,
) -> None:
    """Train the first layers as an honest client."""
    api.client(*folders, server=server, insecure=insecure, threads=threads, progress=_attended())


@app.command()
def attack(
    folder: PartyFolder, server: Server = api.DEFAULT_ADDRESS, insecure: Insecure = False, threads: Threads = None
) -> None:
    """Enrol as a malicious client and write a surrogate."""
    print(api.attack(folder, server=server, insecure=insecure, threads=threads, progress=_attended()))


@app.command()
def health(folder: PartyFolder, server: Server = api.DEFAULT_ADDRESS, insecure: Insecure = False) -> None:
    """Exit with status 0 if the folder's server is answering."""
    if not api.health(folder, server=server, insecure=insecure):
        raise RunError(f"no server of this run answers at {server}")


@app.command(hidden=True)
def container(role: Annotated[str, typer.Argument(help="prepare, client, attacker or scorer")]) -> None:
    """Play a part in docker-compose.yml."""
    from splitaudit.backends.compose import play

    if (scored := play(role)) is not None:
        results, folder, on_host = scored
        _report(results, folder, shown_as=on_host)


@app.command()
def score(folder: Annotated[Path, typer.Argument(metavar="DIR", help="The run's folder.")]) -> None:
    """Score the victim and the surrogates on the test set."""
    _report(api.score(folder), folder)


def _attended() -> bool:
    """False in a child of `run`, whose parent shows the progress."""
    return SUPERVISED not in os.environ


def _report(
    results: "Results | SweepResults", folder: Path, *, status: int | None = None, shown_as: Path | None = None
) -> None:
    from splitaudit.reports.folders import page_of
    from splitaudit.reports.terminal import print_page

    folder = api.folder_path(folder)
    print_page(page_of(folder), shown_as or folder)
    raise typer.Exit(status or int(not results.complete))


def _print_table(rows: list[dict[str, object]], *above: str) -> None:
    from splitaudit.reports.page import Page, Sheet
    from splitaudit.reports.terminal import print_page

    print_page(Page("", list(above), sheets=[Sheet("", rows)]))


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # It would print whatever is left as leaks.
        gc.freeze()


def main() -> None:
    for name, value in THREAD_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # Collecting garbage among torch's modules would add a quarter to every process's start and exit.
    gc.set_threshold(50_000)
    atexit.register(_skip_last_collection)
    if not _attended():
        exit_with_parent()
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    for package in ("splitaudit", "splitaudit_attacker", "splitaudit_client", "splitaudit_server"):
        logging.getLogger(package).setLevel(logging.INFO)
    typer.core.HAS_RICH = False  # Else typer escapes "[required]" for Rich, even in plain help.
    try:
        with memory_errors_as(RunError, "this command"):
            app(prog_name="splitaudit")
    except (InputError, RunError, OSError) as error:
        if not _attended():
            tell_parent(str(error))
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except Exception as error:
        if not _attended():  # A CUDA error has its cause first, and then lines of advice.
            tell_parent(f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}")
        raise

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

from splitaudit import api
from splitaudit.processes import SUPERVISED, THREAD_ENVIRONMENT, exit_with_parent, tell_parent
from splitaudit_core.errors import InputError, RunError

if TYPE_CHECKING:
    from splitaudit.results import Results

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the run.")]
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
def sweep(
    config: ConfigFile,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, or an earlier sweep's to add to.")],
    overrides: Overrides = None,
) -> None:
    """Run a grid of settings and seeds, repeating no work."""
    from splitaudit.tables import print_sweep

    print_sweep(results := api.sweep(config, out, overrides=overrides or ()), out)
    if not results.complete:
        raise typer.Exit(1)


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
    from splitaudit.containers import play

    if (scored := play(role)) is not None:
        _report(*scored)


@app.command()
def score(folder: Annotated[Path, typer.Argument(metavar="DIR", help="The run's folder.")]) -> None:
    """Score the victim and the surrogates on the test set."""
    _report(api.score(folder), folder)


def _attended() -> bool:
    """False in a child of `run`, whose parent shows the progress."""
    return SUPERVISED not in os.environ


def _report(results: "Results", folder: Path) -> None:
    from splitaudit.tables import print_results

    print_results(results, folder)
    if not results.complete:
        raise typer.Exit(1)


def main() -> None:
    for name, value in THREAD_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # Collecting garbage among torch's modules would add a quarter to every process's start and exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    if not _attended():
        exit_with_parent()
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    try:
        app(prog_name="splitaudit")
    except (InputError, RunError, OSError) as error:
        if not _attended():
            tell_parent(str(error))
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)

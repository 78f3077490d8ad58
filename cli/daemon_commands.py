"""`ngramd start`, `stop` and `status`."""

import dataclasses
import json
import os
import subprocess
from typing import IO, Final

import click

from ngramd.cli.parameters import WORKERS, json_option, validate_name
from ngramd.cli.reports import format_status
from ngramd.shm.control import read_status, stop_daemon
from ngramd.shm.launch import launch
from ngramd.shm.segment import DEFAULT_NAME

_DEFAULT_WORKERS_MAX: Final = 8

_name_option: Final = click.option(
    "--name", default=DEFAULT_NAME, callback=validate_name, help="The daemon's name on this host."
)


@click.command()
@_name_option
@click.option(
    "--workers",
    type=WORKERS,
    default=lambda: min(_DEFAULT_WORKERS_MAX, len(os.sched_getaffinity(0))),
    show_default=f"one for each core, up to {_DEFAULT_WORKERS_MAX}",
    help="Worker processes.",
)
@click.option("--detach", is_flag=True, help="Run in the background, and return once ready.")
@click.option(
    "--log-file",
    type=click.File("a", lazy=False),
    help="Append the log here. Otherwise it goes to standard error, or with --detach nowhere.",
)
def start(name: str, workers: int, detach: bool, log_file: IO[str] | None) -> None:
    """Run a daemon, until Ctrl-C, SIGTERM or `ngramd stop`."""

    def announce(pid: int) -> None:
        click.echo(f"ngramd {name!r} is ready: pid {pid}, workers {workers}")

    if detach:
        announce(launch(name, workers, log=log_file or subprocess.DEVNULL).pid)
        return
    from ngramd.daemon.supervisor import Supervisor, log_to  # The other commands need no numba.

    log_to(log_file, name)
    Supervisor(name, workers).run(on_ready=lambda: announce(os.getpid()))


@click.command()
@_name_option
def stop(name: str) -> None:
    """Stop a daemon, and wait until it has ended."""
    stop_daemon(name)
    click.echo(f"ngramd {name!r} has stopped")


@click.command()
@_name_option
@json_option
def status(name: str, as_json: bool) -> None:
    """Show a daemon's workers and clients. Exits with 1 unless it is ready."""
    found = read_status(name)
    click.echo(json.dumps(dataclasses.asdict(found), indent=2) if as_json else format_status(found))
    if not found.ready:
        raise click.exceptions.Exit(1)

"""`ngramd list`."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Final, NamedTuple

import click

from ngramd.cli.commands.parameters import UNIT_SECONDS, json_option
from ngramd.cli.output import format_table, mebibytes, printable
from ngramd.shm.admin.control import find_problems, read_status
from ngramd.shm.admin.discovery import find_daemons
from ngramd.shm.admin.private_daemon import PRIVATE_PREFIX
from ngramd.shm.errors import DaemonError, MismatchError, NotReadyError, NotRunningError
from ngramd.shm.segment.file import find_folder

_THREADS_MAX: Final = 64
_HEADINGS: Final = (
    *("name", "pid", "private", "health", "engines"),
    *("corpus held", "retention", "state folder", "fleet"),
)


class _Daemon(NamedTuple):
    """One row of the list. The fields from `pid` on are None if the segment cannot be read."""

    name: str
    private: bool
    health: str
    problems: list[str]
    pid: int | None = None
    engines: list[str] | None = None
    held_bytes: int | None = None
    corpus_bytes: int | None = None
    retention_s: int | None = None
    has_state_dir: bool | None = None
    fleet: str | None = None


@click.command("list")
@json_option
def list_daemons(as_json: bool) -> None:
    """List the daemons on this host that you can command, engines' private ones included."""
    with ThreadPoolExecutor(_THREADS_MAX) as pool:  # Detecting a hung daemon takes a second.
        daemons = [daemon for daemon in pool.map(_inspect, find_daemons()) if daemon]
    if as_json:
        click.echo(json.dumps([daemon._asdict() for daemon in daemons], indent=2))
    elif daemons:
        table = format_table(_HEADINGS, list(map(_row, daemons)), left=0)
        problems = [f"{one.name}: {'; '.join(one.problems)}" for one in daemons if one.problems]
        click.echo(printable("\n\n".join([table, *problems])))
    else:
        click.echo(printable(f"no daemon of yours is running in {find_folder()}"))


def _inspect(name: str) -> _Daemon | None:
    """Describe a daemon from its segment, without a request. Return None if it has just ended."""
    is_private = name.startswith(PRIVATE_PREFIX)
    try:
        problems, status = find_problems(name), read_status(name)
    except NotRunningError:
        return None
    except MismatchError as error:
        return _Daemon(name, is_private, "mismatched", [str(error)])
    except DaemonError as error:
        health = "starting" if isinstance(error, NotReadyError) else "unhealthy"
        return _Daemon(name, is_private, health, [str(error)])
    return _Daemon(
        name,
        is_private,
        "starting" if not status.ready else "unhealthy" if problems else "healthy",
        problems,
        status.pid,
        [client.engine for client in status.clients],
        status.corpus.held_bytes,
        status.corpus_bytes,
        status.corpus.retention_s,
        status.corpus.snapshot_age_s is not None,
        status.fleet.address if status.fleet else None,
    )


def _row(daemon: _Daemon) -> tuple[object, ...]:
    private = "yes" if daemon.private else "no"
    if daemon.engines is None:
        return daemon.name, "?", private, daemon.health, *"?" * 5
    return (
        *(daemon.name, daemon.pid, private, daemon.health, len(daemon.engines)),
        mebibytes(daemon.held_bytes or 0),
        _format_retention(daemon.retention_s),
        "yes" if daemon.has_state_dir else "no",
        daemon.fleet or "none",
    )


def _format_retention(seconds: int | None) -> str:
    """Format a duration as `--retention` accepts it, with no rounding."""
    if seconds is None:
        return "none"
    unit = next(unit for unit in "dhms" if seconds % UNIT_SECONDS[unit] == 0)
    return f"{seconds // UNIT_SECONDS[unit]}{unit}"

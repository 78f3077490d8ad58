"""`ngramd start` and `stop`."""

import contextlib
import dataclasses
import os
import socket
import subprocess
import sys
from typing import Any

import click

from ngramd.cli.commands import parameters
from ngramd.cli.commands.parameters import is_given, parsed_by, warn_unused
from ngramd.cli.output import note
from ngramd.daemon.fleet.address import FleetAddress
from ngramd.daemon.supervisor.log_output import log_to, logging_fatal_error
from ngramd.daemon.supervisor.metrics_host import parse_metrics_host
from ngramd.shm.admin.config import (
    DEFAULT_CORPUS_BYTES,
    DEFAULT_IDLE_TIMEOUT_S,
    DEFAULT_METRICS_HOST,
    DEFAULT_SNAPSHOT_INTERVAL_S,
    DaemonConfig,
)
from ngramd.shm.admin.control import stop_daemon
from ngramd.shm.admin.host import DEFAULT_WORKERS_MAX, default_workers
from ngramd.shm.admin.log_file import DEFAULT_LOG_BYTES_MAX, open_default_log_file, open_log_file
from ngramd.shm.log import logger


class _LogPath(parameters.GivenPath):
    def __init__(self) -> None:
        super().__init__(dir_okay=False, readable=False, allow_dash=True)
        self.name = "filename"


def _check_fleet(url: str) -> None:
    """Check the URL. If it has a secret, run the command again with the URL in its environment.

    Other users can list a process's arguments, but not its environment.
    """
    if not FleetAddress.parse(url).secrets:
        return
    arguments = [argument for argument in sys.orig_argv if argument != f"--fleet={url}"]
    for index in reversed(range(len(arguments))):
        if arguments[index : index + 2] == ["--fleet", url]:
            del arguments[index : index + 2]
    if arguments != sys.orig_argv:
        os.execve(
            sys.executable, [sys.executable, *arguments[1:]], os.environ | {"NGRAMD_FLEET": url}
        )


def _open_log(
    config: DaemonConfig, given: str | None, detach: bool
) -> tuple[DaemonConfig, int | None]:
    """Return the settings with the log file in them, and its descriptor if there is one."""
    if given == "-":
        return config, sys.stdout.fileno()
    if given:
        descriptor = open_log_file(given)
        path = os.path.realpath(given) if os.path.isfile(given) else None  # Not a pipe or a device.
        return dataclasses.replace(config, log_file=path), descriptor
    if not detach:
        return config, None
    if default := open_default_log_file(config.name):
        config = dataclasses.replace(
            config, log_file=str(default[0]), log_bytes_max=DEFAULT_LOG_BYTES_MAX
        )
        return config, default[1]
    note("Warning: there is no log: neither a home nor /tmp can take one. Give --log-file.")
    return config, subprocess.DEVNULL


def _notify_systemd() -> None:
    """Tell systemd that the daemon is ready, for a unit of `Type=notify`."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):  # An abstract socket.
        address = "\0" + address[1:]
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(b"READY=1", address)
    except OSError as error:
        logger.warning("cannot tell systemd that the daemon is ready: %s", error)


@click.command()
@parameters.name_option
@click.option(
    "--workers",
    type=parameters.WORKERS,
    show_default=f"one for each core it may use, up to {DEFAULT_WORKERS_MAX}",
    help="Worker processes.",
)
@click.option(
    "--cpus", callback=parsed_by(parameters.parse_cpus), help="Run only on these CPUs, as in 0-3,8."
)
@click.option(
    "--busy-poll",
    is_flag=True,
    help="Avoid wake-up latency: a worker that has requests spins, and takes a whole core.",
)
@click.option(
    "--memory-limit",
    "memory_limit_bytes",
    metavar="SIZE",
    callback=parsed_by(parameters.parse_size),
    show_default="half of the memory that the corpus leaves, up to 8GiB",
    help="The memory for requests' histories and indexes.",
)
@click.option(
    "--corpus-size",
    "corpus_bytes",
    metavar="SIZE",
    default=f"{DEFAULT_CORPUS_BYTES >> 20}MiB",
    callback=parsed_by(parameters.parse_corpus_size),
    help="The memory for earlier responses. It is taken only once a request names a namespace.",
)
@click.option(
    "--state-dir",
    type=parameters.GivenPath(file_okay=False, resolve_path=True),
    help="Keep a snapshot of the corpus here, and load it at the start.",
)
@click.option(
    "--snapshot-interval",
    "snapshot_interval_s",
    metavar="SECONDS",
    type=click.IntRange(1, 10**6),
    default=DEFAULT_SNAPSHOT_INTERVAL_S,
    help="How often a corpus that has changed is saved.",
)
@click.option(
    "--retention",
    "retention_s",
    metavar="DURATION",
    callback=parsed_by(parameters.parse_duration),
    help="Erase responses once they are this old, as in 7d or 12h. Pinned ones stay.",
)
@click.option(
    "--discard-excess",
    is_flag=True,
    help="Start even if a shorter --retention or a smaller --corpus-size drops stored responses.",
)
@click.option(
    "--fleet",
    metavar="URL",
    callback=parsed_by(_check_fleet),
    help="Share the corpus through redis://HOST, rediss://HOST or ray://auto. "
    "Put a URL that has a password in the variable.",
)
@click.option(
    "--idle-timeout",
    "idle_timeout_s",
    metavar="SECONDS",
    type=click.IntRange(1, 10**6),
    default=DEFAULT_IDLE_TIMEOUT_S,
    help="Free the requests of a client that is silent for this long.",
)
@click.option(
    "--group",
    "group_id",
    callback=parsed_by(parameters.parse_group),
    help="Let this group's members attach. They can read each other's tokens.",
)
@click.option("--metrics-port", type=click.IntRange(1, 65535), help="Serve Prometheus metrics.")
@click.option(
    "--metrics-host",
    default=DEFAULT_METRICS_HOST,
    callback=parsed_by(parse_metrics_host),
    help="The address for the metrics. 0.0.0.0 or :: is every interface.",
)
@click.option(
    "--namespace-metrics/--no-namespace-metrics",
    default=None,
    show_default="only on a loopback address",
    help="Serve metrics for each namespace. They show tenants' names.",
)
@click.option("--detach", is_flag=True, help="Run in the background, and return once ready.")
@click.option(
    "--log-file",
    type=_LogPath(),
    show_default="standard error, or with --detach a file in ~/.local/state/ngramd",
    help="Append the log here.",
)
def start(workers: int | None, detach: bool, log_file: str | None, **settings: Any) -> None:
    """Run a daemon, until Ctrl-C, SIGTERM or `ngramd stop`."""
    config = DaemonConfig(workers=workers or default_workers(settings["cpus"]), **settings)
    if not config.state_dir:
        warn_unused(["snapshot_interval_s", "discard_excess"], "there is no --state-dir")
    if not config.metrics_port:
        warn_unused(["metrics_host", "namespace_metrics"], "there is no --metrics-port")
    elif os.environ.get("NGRAMD_METRICS_HOST") == "" and not is_given("metrics_host"):
        # click treats an empty variable as unset, and would use the default address.
        raise click.UsageError("NGRAMD_METRICS_HOST is empty. Give it an address, or unset it.")
    config, log = _open_log(config, log_file, detach)

    def announce(pid: int) -> None:
        where = f", log {config.log_file}" if config.log_file else ""
        click.echo(f"ngramd {config.name!r} is ready: pid {pid}, workers {config.workers}{where}")
        _notify_systemd()

    # These imports come late, because `ngramd stop` needs neither numpy nor numba.
    if detach:
        from ngramd.shm.admin.launch import launch

        announce(launch(config, log, on_warning=lambda text: note(f"Warning: {text}")).pid)
        return
    from ngramd.daemon.supervisor.supervisor import Supervisor

    log_to(log, config)
    # With no log file, the command's own error message is the log's last line.
    with contextlib.nullcontext() if log is None else logging_fatal_error():
        Supervisor(config).run(on_ready=lambda _warnings: announce(os.getpid()))


@click.command()
@parameters.name_option
def stop(name: str) -> None:
    """Stop a daemon, and wait until it has ended."""
    stop_daemon(name)
    click.echo(f"ngramd {name!r} has stopped")

"""`ngramd start` and `stop`."""

import os
import subprocess
import sys
from typing import IO, Any

import click

from ngramd.cli.output import note
from ngramd.cli.parameters import (
    WORKERS,
    GivenPath,
    name_option,
    parse_corpus_size,
    parse_cpus,
    parse_duration,
    parse_group,
    parse_size,
    parsed_by,
    warn_unused,
)
from ngramd.daemon.fleet.address import FleetAddress
from ngramd.daemon.supervisor.systemd import notify_ready
from ngramd.shm.admin.config import (
    DEFAULT_CORPUS_BYTES,
    DEFAULT_IDLE_TIMEOUT_S,
    DEFAULT_METRICS_HOST,
    DEFAULT_SNAPSHOT_INTERVAL_S,
    DaemonConfig,
)
from ngramd.shm.admin.control import stop_daemon
from ngramd.shm.admin.host import DEFAULT_WORKERS_MAX, default_workers


def _parse_fleet(url: str) -> str:
    if FleetAddress.parse(url).secrets:
        _take_off_command_line(url)
    return url


def _take_off_command_line(url: str) -> None:
    """Start over with the URL in the environment, which other users cannot list."""
    arguments = [argument for argument in sys.orig_argv if argument != f"--fleet={url}"]
    for place in reversed(range(len(arguments))):
        if arguments[place : place + 2] == ["--fleet", url]:
            del arguments[place : place + 2]
    if arguments != sys.orig_argv:
        os.execve(
            sys.executable, [sys.executable, *arguments[1:]], os.environ | {"NGRAMD_FLEET": url}
        )


@click.command()
@name_option
@click.option(
    "--workers",
    type=WORKERS,
    show_default=f"one for each core it may use, up to {DEFAULT_WORKERS_MAX}",
    help="Worker processes.",
)
@click.option("--cpus", callback=parsed_by(parse_cpus), help="Run only on these, as in 0-3,8.")
@click.option(
    "--busy-poll",
    is_flag=True,
    help="Spare steps the wake-up: a worker that has requests spins, and takes a whole core.",
)
@click.option(
    "--memory-limit",
    "memory_limit_bytes",
    metavar="SIZE",
    callback=parsed_by(parse_size),
    show_default="half of the memory it may use, up to 8GiB",
    help="For histories and indexes.",
)
@click.option(
    "--corpus-size",
    "corpus_bytes",
    metavar="SIZE",
    default=f"{DEFAULT_CORPUS_BYTES >> 20}MiB",
    callback=parsed_by(parse_corpus_size),
    help="For earlier responses. It is taken only once a request names a namespace.",
)
@click.option(
    "--state-dir",
    type=GivenPath(file_okay=False, resolve_path=True),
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
    callback=parsed_by(parse_duration),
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
    callback=parsed_by(_parse_fleet),
    help="Share the corpus through redis://HOST, rediss://HOST or ray://auto. "
    "Give one with a password in the variable.",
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
    callback=parsed_by(parse_group),
    help="Let this group's members attach. They can read each other's tokens.",
)
@click.option("--metrics-port", type=click.IntRange(1, 65535), help="Serve Prometheus metrics.")
@click.option("--metrics-host", default=DEFAULT_METRICS_HOST, help="The address for the metrics.")
@click.option(
    "--namespace-metrics/--no-namespace-metrics", default=True, help="They show tenants' names."
)
@click.option("--detach", is_flag=True, help="Run in the background, and return once ready.")
@click.option(
    "--log-file",
    type=click.File("a", lazy=False),
    help="Append the log here. Otherwise it goes to standard error, or with --detach nowhere.",
)
def start(workers: int | None, detach: bool, log_file: IO[str] | None, **settings: Any) -> None:
    """Run a daemon, until Ctrl-C, SIGTERM or `ngramd stop`."""
    config = DaemonConfig(workers=workers or default_workers(settings["cpus"]), **settings)
    warn_unused(
        ["snapshot_interval_s", "discard_excess"] * (not config.state_dir),
        "there is no --state-dir",
    )
    warn_unused(
        ["metrics_host", "namespace_metrics"] * (not config.metrics_port),
        "there is no --metrics-port",
    )

    def announce(pid: int) -> None:
        click.echo(f"ngramd {config.name!r} is ready: pid {pid}, workers {config.workers}")
        notify_ready()

    # Imported late: the other commands need neither numpy nor numba.
    if detach:
        from ngramd.shm.admin.launch import launch

        log = log_file or subprocess.DEVNULL
        announce(launch(config, log, on_warning=lambda text: note(f"Warning: {text}")).pid)
        return
    from ngramd.daemon.supervisor.supervisor import Supervisor, log_to

    log_to(log_file, config)
    Supervisor(config).run(on_ready=lambda _warnings: announce(os.getpid()))


@click.command()
@name_option
def stop(name: str) -> None:
    """Stop a daemon, and wait until it has ended."""
    stop_daemon(name)
    click.echo(f"ngramd {name!r} has stopped")

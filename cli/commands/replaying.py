"""The flags, checks and resources that `replay` and `tune` share."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

import click

from ngramd.cli.commands.parameters import Decorator, GivenPath, stacked, warn_unused
from ngramd.cli.logs.errors import import_extra
from ngramd.cli.logs.spool import Spool
from ngramd.cli.logs.traces import Log
from ngramd.cli.output import note
from ngramd.shm import DaemonError, PrivateDaemon
from ngramd.shm.admin.corpus import forget_namespace
from ngramd.shm.limits import REQUESTS_MAX

replay_options: Decorator = stacked(
    click.option(
        "--concurrency", type=click.IntRange(1, REQUESTS_MAX), default=1, help="Requests in flight."
    ),
    click.option(
        "--namespace-field", metavar="FIELD", help="The tenant's field. Tenants are kept apart."
    ),
    click.option("--no-corpus", is_flag=True, help="Draft from each request's own history alone."),
    click.option(
        "--report",
        type=GivenPath(dir_okay=False, readable=False, writable=True, path_type=Path),
        metavar="FILE.html",
        help="Also write a page of charts. It quotes a few responses.",
    ),
)


@contextlib.contextmanager
def private_daemon(workers: int = 1) -> Iterator[str]:
    """Run a private daemon, and yield its name."""
    note("starting a private daemon (the first start compiles it)")
    with PrivateDaemon(workers) as daemon:
        yield daemon.name


@contextlib.contextmanager
def fresh_namespace(daemon_name: str) -> Iterator[str]:
    """Yield a new namespace and then forget it, so that no text stays in a running daemon."""
    namespace = f"replay-{secrets.token_hex(8)}"
    try:
        yield namespace
    except BaseException:
        with contextlib.suppress(DaemonError):  # The first error is the one to report.
            forget_namespace(daemon_name, namespace, recursive=True)
        raise
    forget_namespace(daemon_name, namespace, recursive=True)


def check_corpus_flags(namespace: str | None, no_corpus: bool, log: Log) -> None:
    if no_corpus:
        warn_unused(["namespace_field"], "with --no-corpus nothing is shared")
    if namespace and (no_corpus or log.namespace_field):
        other = "--no-corpus asks for none" if no_corpus else "--namespace-field for several"
        raise click.UsageError(f"--namespace picks a corpus and {other}: give one")


def describe_users(log: Log, requests: Spool) -> str | None:
    """Return a sentence if the log has several users and no --namespace-field was given."""
    if requests.user_count < 2:
        return None
    fields = ", ".join(map(ascii, sorted(log.users.fields)))
    return f"The log has {requests.user_count:,} users, going by {fields}."


def check_report_path(report: Path | None, log: Log) -> None:
    """Refuse a report that cannot be written or would destroy a log, before any work is done."""
    if report is None:
        return
    if not report.exists() and not os.access(report.parent / ".", os.W_OK | os.X_OK):
        fault = "its folder does not exist, or is not writable"
    elif report.exists() and any(path.exists() and report.samefile(path) for path in log.paths):
        fault = "it is the log itself"
    elif report.is_file() and report.stat().st_size and report.suffix not in (".html", ".htm"):
        fault = "it exists and is not an .html file"  # It may come from `--report *.jsonl`.
    else:
        for module in ("jinja2", "matplotlib"):
            import_extra(module, "report", "--report")
        return
    raise click.BadParameter(f"cannot write {str(report)!a}: {fault}", param_hint="--report")

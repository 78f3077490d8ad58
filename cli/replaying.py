"""What `replay` and `tune` share: their daemon, their progress, and comparing drafters."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Final

import click

from ngramd.cli.output import note, progress_bar
from ngramd.cli.parameters import GivenPath
from ngramd.shm.admin.private_daemon import PrivateDaemon
from ngramd.shm.limits import REQUESTS_MAX

if TYPE_CHECKING:
    from ngramd.integration.replay.figures import Outcome
    from ngramd.integration.replay.settings import ReplaySettings
    from ngramd.integration.replay.spool import Spool
    from ngramd.integration.replay.traces import Log
    from ngramd.integration.replay.tune.drafters import Target
    from ngramd.integration.replay.tune.survey import Survey
report_option: Final = click.option(
    "--report",
    type=GivenPath(dir_okay=False, readable=False, writable=True, path_type=Path),
    metavar="FILE.html",
    help="Also write a page of charts. It quotes a few responses.",
)
concurrency_option: Final = click.option(
    "--concurrency", type=click.IntRange(1, REQUESTS_MAX), default=1, help="Requests in a batch."
)
no_corpus_option: Final = click.option(
    "--no-corpus", is_flag=True, help="Draft from each request's own history alone."
)


@contextlib.contextmanager
def private_daemon(workers: int = 1) -> Iterator[str]:
    """Yield its name."""
    note("starting a private daemon (the first start compiles it)")
    with PrivateDaemon(workers) as daemon:
        yield daemon.name


def replay_with_progress(
    daemon_name: str,
    requests: "Spool",
    settings: "ReplaySettings",
    *,
    ranks: int = 1,
    fresh_corpus: bool = False,
) -> "Outcome":
    from ngramd.integration.replay import engine
    from ngramd.integration.replay.corpus_use import fresh_namespace

    with contextlib.ExitStack() as resources:
        if fresh_corpus:
            settings = settings.with_namespace(
                resources.enter_context(fresh_namespace(daemon_name))
            )
        label = f"replaying {requests.requests} requests"
        bar = resources.enter_context(progress_bar(label, requests.requests))
        # Imported late: only the first needs torch, and other commands need no numba.
        if ranks > 1:
            from ngramd.integration.replay.ranks import replay_in_ranks

            return replay_in_ranks(daemon_name, ranks, requests, settings, bar.update)
        from ngramd.shm import Client

        with Client.connect(daemon_name, deadline_ms=None) as client:
            return engine.replay(client, requests, settings, bar.update)


def check_report_path(report: Path | None, log: "Log") -> None:
    """Before the work, not after it."""
    if report is None:
        return
    if not report.exists() and not os.access(report.parent / ".", os.W_OK | os.X_OK):
        fault = "its folder does not exist, or is not writable"
    elif report.exists() and any(path.exists() and report.samefile(path) for path in log.paths):
        fault = "it is the log itself"
    elif report.is_file() and report.stat().st_size and report.suffix not in (".html", ".htm"):
        fault = "it exists and is not an .html file"  # As after `--report *.jsonl`.
    else:
        return
    raise click.BadParameter(f"cannot write {str(report)!a}: {fault}", param_hint="--report")


def compare_drafters(
    daemon_name: str,
    requests: "Spool",
    targets: list["Target"],
    *,
    k_max: int,
    concurrency: int,
    with_corpus: bool,
) -> list["Survey"]:
    """The daemon must be a private one: its corpus starts empty, and is not cleared."""
    from ngramd.integration.replay.tune.drafters import drafters_for
    from ngramd.integration.replay.tune.survey import run_survey
    from ngramd.shm import Client

    drafters = drafters_for(targets, with_corpus)
    surveys = []
    with Client.connect(daemon_name, deadline_ms=None) as client:
        for number, drafter in enumerate(drafters, start=1):
            label = f"[{number}/{len(drafters)}] {drafter.label}"
            label += f" ({drafter.options.tie})" if drafter.is_vllms_ngram else ""
            proposer = drafter.new_model() if drafter.is_vllms_suffix else client
            with progress_bar(label, requests.requests) as bar:
                surveys.append(
                    run_survey(proposer, requests, drafter, k_max, concurrency, bar.update)
                )
    return surveys

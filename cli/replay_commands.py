"""`ngramd replay` and `demo`."""

import contextlib
import importlib.util
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

import click
from click.core import ParameterSource

from ngramd.cli.log_options import log_options, read_log
from ngramd.cli.parameters import (
    DEFAULT_K,
    LOOKUP_LEN,
    WORKERS,
    K,
    json_option,
    parse_name,
    parsed_by,
)
from ngramd.cli.reports import format_figures
from ngramd.cli.terminal import progress_bar
from ngramd.integration.replay import engine
from ngramd.integration.replay.errors import missing_extra
from ngramd.shm import DraftOptions
from ngramd.shm.control import is_usable
from ngramd.shm.limits import REQUESTS_MAX
from ngramd.shm.options import DRAFTERS, TIES
from ngramd.shm.private_daemon import PRIVATE_WORKERS, PrivateDaemon
from ngramd.shm.segment import DEFAULT_NAME

if TYPE_CHECKING:
    from ngramd.integration.replay.spool import Spool
    from ngramd.integration.replay.traces import Log

_DEFAULTS: Final = DraftOptions()
_RANKS_MAX: Final = 64
_DEMO_TRACE: Final = Path(__file__).with_name("demo_trace.jsonl")
_DEMO_OPTIONS: Final = DraftOptions(prompt_lookup_min=2, prompt_lookup_max=8)


@click.command()
@log_options
@click.option("--drafter", type=click.Choice(DRAFTERS), default=_DEFAULTS.drafter)
@click.option(
    "--prompt-lookup-min",
    type=LOOKUP_LEN,
    default=_DEFAULTS.prompt_lookup_min,
    help="The shortest suffix to look up.",
)
@click.option(
    "--prompt-lookup-max",
    type=LOOKUP_LEN,
    default=_DEFAULTS.prompt_lookup_max,
    help="The longest suffix to look up.",
)
@click.option(
    "--tie", type=click.Choice(TIES), default=_DEFAULTS.tie, help="Which occurrence to copy from."
)
@click.option("-k", type=K, default=DEFAULT_K, help="The longest draft.")
@click.option(
    "--tp", type=click.IntRange(1, _RANKS_MAX), default=1, help="Ranks; more than 1 needs torch."
)
@click.option(
    "--concurrency", type=click.IntRange(1, REQUESTS_MAX), default=1, help="Requests in a batch."
)
@click.option("--name", callback=parsed_by(parse_name), help="Use the running daemon of this name.")
@click.option("--workers", type=WORKERS, help="Use a private daemon with this many workers.")
@json_option
def replay(
    log: "Log",
    k: int,
    tp: int,
    concurrency: int,
    name: str | None,
    workers: int | None,
    as_json: bool,
    **draft_options: Any,
) -> None:
    """Decode recorded traffic speculatively, and show how much was drafted right.

    LOG holds API calls, a batch's input and output, conversations, prompts with responses, or
    token ids: as JSON Lines, JSON, CSV, TSV or Parquet, gzipped or not. - is standard input.

    With neither --name nor --workers, it uses the default daemon if that runs, or a private one.
    """
    name, workers = _choose_daemon(name, workers)
    try:
        settings = engine.ReplaySettings(DraftOptions(**draft_options), k, concurrency)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if tp > 1 and importlib.util.find_spec("torch") is None:
        raise missing_extra("torch", "torch", f"--tp {tp}")
    if not name and not workers and is_usable(DEFAULT_NAME):
        name = DEFAULT_NAME
    with read_log(log) as requests, _daemon(name, workers or PRIVATE_WORKERS) as daemon_name:
        figures = _replay_with_progress(daemon_name, tp, requests, settings)
    if log.on_bad:
        figures["skipped_records"] = log.bad_records
    click.echo(json.dumps(figures, indent=2) if as_json else format_figures(figures))


@click.command()
def demo() -> None:
    """Replay a small model's recorded answers through a private daemon."""
    from ngramd.integration.replay.spool import spooled
    from ngramd.integration.replay.traces import read_trace

    settings = engine.ReplaySettings(_DEMO_OPTIONS, DEFAULT_K, concurrency=1)
    with (
        spooled(read_trace(_DEMO_TRACE)) as requests,
        _daemon(None, PRIVATE_WORKERS) as daemon_name,
    ):
        figures = _replay_with_progress(daemon_name, 1, requests, settings)
    click.echo(format_figures(figures))
    click.echo(
        f"\nWith these drafts, SmolLM2-135M-Instruct writes its {figures['tokens']} tokens in "
        f"{figures['steps']} forward passes.\nFor your own traffic, see `ngramd replay --help`."
    )


def _choose_daemon(name: str | None, workers: int | None) -> tuple[str | None, int | None]:
    """A flag beats a variable, and NGRAMD_NAME beats NGRAMD_WORKERS, which `start` also reads."""
    source = click.get_current_context().get_parameter_source
    if source("workers") is not ParameterSource.COMMANDLINE:
        return name, workers
    if source("name") is ParameterSource.COMMANDLINE:
        raise click.UsageError("--name picks a running daemon and --workers starts one: give one")
    return None, workers


@contextlib.contextmanager
def _daemon(name: str | None, private_workers: int) -> Iterator[str]:
    if name:
        click.echo(f"using the daemon {name!r}", err=True)
        yield name
    else:
        click.echo("starting a private daemon (the first start compiles it)", err=True)
        with PrivateDaemon(private_workers) as daemon:
            yield daemon.name


def _replay_with_progress(
    daemon_name: str, ranks: int, requests: "Spool", settings: engine.ReplaySettings
) -> dict[str, Any]:
    with progress_bar(f"replaying {requests.requests} requests", requests.requests) as bar:
        # Imported late: only the first needs torch, and other commands need no numba.
        if ranks > 1:
            from ngramd.integration.replay.ranks import replay_in_ranks

            return replay_in_ranks(daemon_name, ranks, requests, settings, bar.update).figures()
        from ngramd.shm import Client

        with Client.connect(daemon_name, deadline_ms=None) as client:
            return engine.replay(client, requests, settings, bar.update).figures()

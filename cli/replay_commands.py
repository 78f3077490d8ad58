"""`ngramd replay` and `demo`."""

import contextlib
import importlib.util
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

import click
from click.core import ParameterSource

from ngramd.cli.drafter_flags import drafter_flags
from ngramd.cli.log_options import log_options, read_log, scope_to_log
from ngramd.cli.output import format_figures, note
from ngramd.cli.parameters import DEFAULT_K, WORKERS, K, json_option, parse_name, parsed_by
from ngramd.cli.replaying import (
    check_report_path,
    compare_drafters,
    concurrency_option,
    no_corpus_option,
    private_daemon,
    replay_with_progress,
    report_option,
)
from ngramd.integration.replay.errors import missing_extra
from ngramd.integration.vllm.generations import Generation
from ngramd.shm import DraftOptions
from ngramd.shm.admin.control import is_usable
from ngramd.shm.admin.private_daemon import PRIVATE_WORKERS
from ngramd.shm.options import DRAFTERS, drafters_with
from ngramd.shm.segment.mapping import DEFAULT_NAME

if TYPE_CHECKING:
    from ngramd.integration.replay.figures import Outcome
    from ngramd.integration.replay.spool import Spool
    from ngramd.integration.replay.traces import Log

_DEFAULTS: Final = DraftOptions()
_RANKS_MAX: Final = 64
_UNSET: Final = ParameterSource.DEFAULT
_DEMO_TRACE: Final = Path(__file__).with_name("demo_trace.jsonl")
_DEMO_OPTIONS: Final = DraftOptions(prompt_lookup_min=2, prompt_lookup_max=8)


@click.command()
@log_options
@click.option("--drafter", type=click.Choice(list(DRAFTERS)), default=_DEFAULTS.drafter)
@drafter_flags(with_defaults=True)
@click.option(
    "--namespace",
    help="Read and feed this part of a running daemon's corpus, not a fresh one.",
)
@no_corpus_option
@click.option("-k", type=K, default=DEFAULT_K, help="The longest draft.")
@click.option(
    "--tp", type=click.IntRange(1, _RANKS_MAX), default=1, help="Ranks; more than 1 needs torch."
)
@concurrency_option
@click.option("--name", callback=parsed_by(parse_name), help="Use the running daemon of this name.")
@click.option("--workers", type=WORKERS, help="Use a private daemon with this many workers.")
@report_option
@json_option
def replay(
    log: "Log",
    no_corpus: bool,
    k: int,
    tp: int,
    concurrency: int,
    name: str | None,
    workers: int | None,
    report: Path | None,
    as_json: bool,
    **draft_options: Any,
) -> None:
    """Decode recorded traffic speculatively, and show how much was drafted right.

    LOG holds API calls, a batch's input and output, conversations, prompts with responses, or
    token ids: as JSON Lines, JSON, CSV, TSV or Parquet, gzipped or not. - is standard input.

    With neither --name nor --workers, it uses the default daemon if that runs, or a private one.
    """
    from ngramd.integration.replay.report.responses import choose_requests
    from ngramd.integration.replay.settings import ReplaySettings

    name, workers = _choose_daemon(name, workers)
    if not name and not workers and is_usable(DEFAULT_NAME):
        name = DEFAULT_NAME
    options = _check_options(draft_options, no_corpus, name)
    check_report_path(report, log)
    if tp > 1 and importlib.util.find_spec("torch") is None:
        raise missing_extra("torch", "torch", f"--tp {tp}")
    is_fresh = DRAFTERS[options.drafter].takes_namespace and not (options.namespace or no_corpus)
    with read_log(log) as requests:
        settings = ReplaySettings(options, k, concurrency, choose_requests(requests.requests))
        if options.namespace:
            settings = settings.with_namespace(scope_to_log(options.namespace, log))
        with _daemon(name, workers or PRIVATE_WORKERS) as daemon_name:
            outcome = replay_with_progress(
                daemon_name, requests, settings, ranks=tp, fresh_corpus=is_fresh
            )
        figures = outcome.figures()
        if log.on_bad:
            figures["skipped_records"] = log.bad_records
        click.echo(json.dumps(figures, indent=2) if as_json else format_figures(figures))
        if report:
            _report(report, log, requests, outcome, with_corpus=not no_corpus)


@click.command()
def demo() -> None:
    """Replay a small model's recorded answers through a private daemon."""
    from ngramd.integration.replay.settings import ReplaySettings
    from ngramd.integration.replay.spool import spooled
    from ngramd.integration.replay.traces import read_trace

    settings = ReplaySettings(_DEMO_OPTIONS, DEFAULT_K, concurrency=1)
    with spooled(read_trace(_DEMO_TRACE)) as requests, private_daemon(PRIVATE_WORKERS) as name:
        figures = replay_with_progress(name, requests, settings).figures()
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


def _check_options(given: dict[str, Any], no_corpus: bool, daemon_name: str | None) -> DraftOptions:
    is_chosen = click.get_current_context().get_parameter_source("drafter") is not _UNSET
    if given["tree"] and not is_chosen:
        given["drafter"] = drafters_with("takes_tree")[0]
    try:
        options = DraftOptions(**given)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if options.namespace and no_corpus:
        raise click.UsageError("--namespace picks a corpus and --no-corpus asks for none: give one")
    if options.namespace and daemon_name is None:
        raise click.UsageError(
            "--namespace needs a running daemon: a private one ends with the run"
        )
    return options


@contextlib.contextmanager
def _daemon(name: str | None, private_workers: int) -> Iterator[str]:
    if name:
        note(f"using the daemon {name!r}")
        yield name
    else:
        with private_daemon(private_workers) as private_name:
            yield private_name


def _report(
    path: Path, log: "Log", requests: "Spool", outcome: "Outcome", with_corpus: bool
) -> None:
    from ngramd.integration.replay.report.page import render_report, write_report

    settings = outcome.settings
    generation = Generation.V1 if settings.options.tie == "earliest" else Generation.V2
    with private_daemon() as daemon_name:  # The comparison must not load a daemon that is in use.
        surveys = compare_drafters(
            daemon_name,
            requests,
            [generation],
            k_max=settings.k,
            concurrency=settings.concurrency,
            with_corpus=with_corpus,
        )
    write_report(path, render_report(log, outcome, surveys))
    note(f"wrote {path}")

"""`ngramd replay` and `demo`."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any, Final

import click
from tabulate import tabulate

from ngramd.cli.commands import parameters, replaying
from ngramd.cli.commands.drafter_flags import drafter_flags
from ngramd.cli.commands.log_options import (
    log_options,
    read_log,
    scope_to_log,
    warn_of_default_tokenizer,
)
from ngramd.cli.commands.parameters import DEFAULT_K, is_given, warn_unused
from ngramd.cli.logs.errors import import_extra
from ngramd.cli.logs.spool import Spool, spooled
from ngramd.cli.logs.traces import Log, read_trace
from ngramd.cli.output import format_figures, note, progress_bar
from ngramd.cli.replay import engine
from ngramd.cli.replay.figures import Outcome
from ngramd.cli.replay.settings import ReplaySettings, choose_samples
from ngramd.integration.vllm.generations import Generation
from ngramd.shm import DraftOptions
from ngramd.shm.admin.private_daemon import PRIVATE_WORKERS
from ngramd.shm.options import DRAFTERS, OWN_OPTIONS, choose_drafter
from ngramd.shm.segment.mapping import DEFAULT_NAME

_DEMO_TRACE: Final = Path(__file__).parents[1] / "demo_trace.jsonl"
_DEMO_DRAFTERS: Final = {
    "vLLM's ngram rule, its default lookup of 5": DraftOptions(prompt_lookup_max=5),
    "vLLM's ngram rule, lookup 2 to 8": DraftOptions(prompt_lookup_min=2, prompt_lookup_max=8),
    "ngramd's suffix, the default": DraftOptions(),
    "ngramd's suffix, with a namespace": DraftOptions(namespace="demo"),
}
_POOLED: Final = (
    " They draft from each other's responses here, which overstates the gain if they must be kept "
    "apart: see --namespace-field."
)


@click.command()
@log_options
@click.option(
    "--drafter",
    type=click.Choice(list(DRAFTERS)),
    show_default="suffix, or ngram if one of its options is given",
)
@drafter_flags(with_defaults=True)
@click.option(
    "--namespace",
    allow_from_autoenv=False,
    help="Draft from this namespace of a running daemon, and add the log's responses to it.",
)
@click.option("-k", type=parameters.K, default=DEFAULT_K, help="The longest draft.")
@click.option("--tp", type=click.IntRange(1, 64), default=1, help="Ranks; more than 1 needs torch.")
@click.option(
    "--name",
    callback=parameters.valid_name,
    help="Use the running daemon of this name. Its variable counts only with --namespace.",
)
@click.option("--workers", type=parameters.WORKERS, help="The private daemon's workers.")
@replaying.replay_options
@parameters.json_option
def replay(
    log: Log,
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
    token ids: as JSON Lines, JSON, CSV, TSV or Parquet, compressed or not. - is standard input.

    It starts a private daemon, unless --name or --namespace asks for one that is running.
    """
    name = _choose_daemon(name, draft_options["namespace"])
    options = _check_options(draft_options, no_corpus, name, log)
    replaying.check_report_path(report, log)
    if tp > 1:
        import_extra("torch", "torch", f"--tp {tp}")
    has_corpus = DRAFTERS[options.drafter].takes_namespace and not no_corpus
    with read_log(log, needs_text=bool(report or options.namespace)) as requests:
        if users := replaying.describe_users(log, requests):
            note(users + _POOLED if has_corpus else users)
        with contextlib.ExitStack() as resources:
            if name:
                note(f"using the daemon {name!r}")
            else:
                name = resources.enter_context(replaying.private_daemon(workers or PRIVATE_WORKERS))
            namespace = None
            if options.namespace:
                namespace = scope_to_log(options.namespace, log)
                warn_of_default_tokenizer(log)
            elif has_corpus:
                namespace = resources.enter_context(replaying.fresh_namespace(name))
            options = dataclasses.replace(options, namespace=namespace)
            settings = ReplaySettings(options, k, concurrency, choose_samples(requests.requests))
            outcome = _replay(name, requests, settings, tp)
        figures = outcome.figures() | ({"skipped_records": log.bad_records} if log.on_bad else {})
        click.echo(json.dumps(figures, indent=2) if as_json else format_figures(figures))
        if report:  # These imports compile code, so only a report pays for them.
            from ngramd.cli.report.page import write_report
            from ngramd.cli.tune.trials import Trials

            target = Generation.V1 if options.tie == "earliest" else Generation.V2
            # The comparison gets its own daemon, so that it does not load one that is in use.
            with replaying.private_daemon() as name:
                surveys = Trials(name, requests).survey([target], k, concurrency, not no_corpus)
            write_report(report, log, outcome, surveys)
            note(f"wrote {report}")


@click.command()
def demo() -> None:
    """Replay a small model's recorded answers with the default drafter, and with vLLM's rule."""
    rows = []
    with (
        spooled(read_trace(_DEMO_TRACE)) as requests,
        replaying.private_daemon(PRIVATE_WORKERS) as name,
    ):
        for title, options in _DEMO_DRAFTERS.items():
            figures = _replay(name, requests, ReplaySettings(options, DEFAULT_K, 1)).figures()
            rows.append((title, figures["steps"], f"{figures['tokens_per_step']:.2f}"))
    click.echo(
        f"SmolLM2-135M-Instruct wrote {figures['tokens']} tokens for {requests.requests} requests. "
        f"With drafts of up to {DEFAULT_K} tokens, that takes:\n\n"
        f"{tabulate(rows, ['drafter', 'forward passes', 'tokens per step'], floatfmt='.2f')}\n\n"
        "For your own traffic, see `ngramd replay --help`."
    )


def _choose_daemon(name: str | None, namespace: str | None) -> str | None:
    """Return a running daemon's name, or None for a private one.

    A replay pushes other responses out of a corpus, so only a flag sends it to a running daemon.
    NGRAMD_NAME and NGRAMD_WORKERS may have been set for the service.
    """
    has_name, has_workers = is_given("name", as_flag=True), is_given("workers", as_flag=True)
    if has_name and has_workers:
        raise click.UsageError("--name picks a running daemon and --workers starts one: give one")
    return (name or DEFAULT_NAME) if has_name or (namespace and not has_workers) else None


def _check_options(
    given: dict[str, Any], no_corpus: bool, daemon: str | None, log: Log
) -> DraftOptions:
    given["drafter"] = given["drafter"] or choose_drafter(list(filter(is_given, OWN_OPTIONS)))
    if not is_given("prompt_lookup_min"):
        given["prompt_lookup_min"] = min(given["prompt_lookup_min"], given["prompt_lookup_max"])
    try:
        options = DraftOptions(**given)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    unused = [name for name, option in OWN_OPTIONS.items() if option.drafter != options.drafter]
    if not DRAFTERS[options.drafter].takes_namespace:
        unused += ["no_corpus", "namespace_field"]
    warn_unused(unused, f"the drafter is {options.drafter}")
    replaying.check_corpus_flags(options.namespace, no_corpus, log)
    if options.namespace and daemon is None:
        raise click.UsageError(
            "--namespace needs a running daemon: a private one ends with the run"
        )
    return options


def _replay(daemon: str, requests: Spool, settings: ReplaySettings, ranks: int = 1) -> Outcome:
    with progress_bar(f"replaying {requests.requests} requests", requests.requests) as bar:
        if ranks > 1:  # Only several ranks need torch.
            from ngramd.cli.replay.ranks import replay_in_ranks

            return replay_in_ranks(daemon, ranks, requests, settings, bar.update)
        from ngramd.shm import Client

        with Client.connect(daemon, deadline_ms=None, engine_name="replay") as client:
            return engine.replay(client, requests, settings, bar.update)

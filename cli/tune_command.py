"""`ngramd tune`."""

import dataclasses
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Final

import click

from ngramd.cli.log_options import log_options, read_log
from ngramd.cli.output import note
from ngramd.cli.parameters import K, json_option, parsed_by
from ngramd.cli.replaying import (
    check_report_path,
    compare_drafters,
    concurrency_option,
    no_corpus_option,
    private_daemon,
    replay_with_progress,
    report_option,
)
from ngramd.integration.replay.errors import ReplayError
from ngramd.integration.vllm.generations import (
    Generation,
    UnsupportedVllmError,
    installed_generation,
    parse_version,
)
from ngramd.integration.vllm.options import CHAINS_ONLY

if TYPE_CHECKING:
    from ngramd.integration.replay.spool import Spool
    from ngramd.integration.replay.traces import Log
    from ngramd.integration.replay.tune.advice import Advice
    from ngramd.integration.replay.tune.drafters import Target

_DEFAULT_K_MAX: Final = 16
_DEFAULT_VERIFY_COST: Final = 0.05


def _parse_cost(text: str) -> float:
    try:
        cost = float(text)
    except ValueError:
        cost = math.nan
    if not 0 <= cost <= 10:
        raise ValueError(f"{text[:40]!a} is not a number from 0 to 10, such as 0.05")
    return cost


@click.command()
@log_options
@click.option(
    "--verify-cost",
    type=str,
    metavar="COST",
    default=str(_DEFAULT_VERIFY_COST),
    callback=parsed_by(_parse_cost),
    help="What one more token to verify adds to a step, as a share of a step without drafts.",
)
@click.option(
    "--vllm",
    "generation",
    metavar="VERSION",
    callback=parsed_by(parse_version),
    help="The vLLM to tune for. By default the one installed here, or else all.",
)
@click.option("--tree", is_flag=True, help="Tune for SGLang, which verifies trees.")
@click.option("--k-max", type=K, default=_DEFAULT_K_MAX, help="The longest draft to try.")
@concurrency_option
@no_corpus_option
@report_option
@json_option
def tune(
    log: "Log",
    verify_cost: float,
    generation: Generation | None,
    tree: bool,
    k_max: int,
    concurrency: int,
    no_corpus: bool,
    report: Path | None,
    as_json: bool,
) -> None:
    """Estimate what speculation would gain on recorded traffic, and print the best engine flags.

    It compares vLLM's own ngram and suffix drafters with ngramd's, over k and confidence. LOG is
    as for `ngramd replay`.
    """
    from ngramd.cli.tuning_text import advice_as_json, format_advice
    from ngramd.integration.replay.tune.advice import Advice
    from ngramd.integration.replay.tune.drafters import SGLANG

    if tree and generation:
        raise click.UsageError(f"{CHAINS_ONLY}: give --tree or --vllm")
    check_report_path(report, log)
    targets: list[Target] = [SGLANG] if tree else [generation] if generation else _likely_targets()
    with read_log(log) as requests:
        if requests.response_tokens == requests.requests:
            raise ReplayError(f"every response in {log.name} is one token: there is none to draft")
        with private_daemon() as daemon_name:
            surveys = compare_drafters(
                daemon_name,
                requests,
                targets,
                k_max=k_max,
                concurrency=concurrency,
                with_corpus=not no_corpus,
            )
            advice = [Advice(surveys, each, verify_cost) for each in targets]
            try:
                if report:
                    _report_the_best(report, log, requests, daemon_name, advice, concurrency)
            finally:  # A report that cannot be written does not lose the result.
                if as_json:
                    click.echo(json.dumps(advice_as_json(advice, log, requests), indent=2))
                else:
                    click.echo(format_advice(advice, requests))


def _likely_targets() -> list["Target"]:
    try:
        return [installed_generation()]
    except UnsupportedVllmError:
        return [Generation.V1, Generation.V2]


def _report_the_best(
    report: Path,
    log: "Log",
    requests: "Spool",
    daemon_name: str,
    advice: list["Advice"],
    concurrency: int,
) -> None:
    from ngramd.integration.replay.engine import replay
    from ngramd.integration.replay.report.page import render_report, write_report
    from ngramd.integration.replay.report.responses import choose_requests
    from ngramd.integration.replay.settings import ReplaySettings

    best = max((each.best() for each in advice), key=lambda estimate: estimate.speedup).point
    options = dataclasses.replace(best.drafter.options, min_confidence=best.min_confidence)
    settings = ReplaySettings(options, best.k, concurrency, choose_requests(requests.requests))
    if best.drafter.is_vllms_suffix:
        label = best.drafter.label
        outcome = replay(best.drafter.new_model(), requests, settings, lambda _finished: None)
    else:
        label = None
        outcome = replay_with_progress(
            daemon_name, requests, settings, fresh_corpus=best.drafter.has_corpus
        )
    write_report(report, render_report(log, outcome, advice[0].surveys, advice, label))
    note(f"wrote {report}")

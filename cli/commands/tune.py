"""`ngramd tune`."""

import dataclasses
import json
from pathlib import Path
from typing import Any, Final

import click

from ngramd.cli.commands import parameters, replaying
from ngramd.cli.commands.head_option import head_option
from ngramd.cli.commands.log_options import log_options, read_log
from ngramd.cli.commands.parameters import is_given, number_from, parsed_by, warn_unused
from ngramd.cli.logs.errors import ReplayError
from ngramd.cli.logs.traces import Log
from ngramd.cli.output import note
from ngramd.cli.tune.costs import ASSUMED_STEP_MS, Costs, measure_costs
from ngramd.integration.core.options import check_namespace_part
from ngramd.integration.vllm import generations
from ngramd.integration.vllm.options import CHAINS_ONLY
from ngramd.integration.vllm.refusals import V1_HYBRID_FAULT
from ngramd.shm.limits import ENGINE_K

_APART: Final = (
    "They are kept apart here: none drafts from another's responses. --namespace-field groups "
    "them by another field."
)
_SGLANG_HYBRID: Final = """NGRAMD_SGLANG_OPTIONS='{"hybrid": true}'"""
_POOLED: Final = "With --namespace, each of them can learn what the others were answered."


@click.command()
@log_options
@click.option("--server", metavar="URL", help="Measure the next three costs on this idle server.")
@click.option(
    "--verify-cost",
    **number_from(0, 10, "0.05"),
    help="What one more token for each request adds to a step, as a share of one without drafts.",
)
@click.option(
    "--step-ms",
    **number_from(0.01, 10**6, f"{ASSUMED_STEP_MS:g}"),
    help="The time of a step without drafts.",
)
@click.option(
    "--prefill-ms", **number_from(0, 10**6, "0"), help="The prefill time for 1,000 tokens."
)
@click.option(
    "--vllm",
    "generation",
    metavar="VERSION",
    callback=parsed_by(generations.parse_version),
    help="The vLLM to tune for. By default the one installed here, or else all.",
)
@head_option
@click.option("--tree", is_flag=True, help="Tune for SGLang, which verifies trees.")
@click.option(
    "--k-max",
    type=parameters.K,
    default=ENGINE_K,
    help="The longest draft to try, and the ceiling to advise for ngramd.",
)
@click.option(
    "--namespace",
    callback=parsed_by(lambda text: check_namespace_part(text, "an engine's namespace")),
    allow_from_autoenv=False,
    help="Advise that all of the log's users share this namespace. By default a new name is made.",
)
@replaying.replay_options
@click.option("--verbose", is_flag=True, help="Also compare the drafters, trees and tenants.")
@parameters.json_option
def tune(
    log: Log,
    server: str | None,
    generation: generations.Generation | None,
    head: dict[str, Any] | None,
    tree: bool,
    k_max: int,
    namespace: str | None,
    concurrency: int,
    no_corpus: bool,
    report: Path | None,
    verbose: bool,
    as_json: bool,
    **given: float,
) -> None:
    """Estimate the tokens per second that speculation would give, and print the best engine flags.

    It compares vLLM's own drafters with ngramd's. LOG is as for `ngramd replay`.
    """
    # Some of these imports compile code, which `ngramd --help` should not wait for.
    from ngramd.cli.report.page import write_report
    from ngramd.cli.tune import wording
    from ngramd.cli.tune.drafters import SGLANG, likely_targets
    from ngramd.cli.tune.trials import Trials

    if tree and generation:
        raise click.UsageError(f"{CHAINS_ONLY}: give --tree or --vllm")
    if head and tree:
        raise click.UsageError(
            f"--head is for vLLM. In SGLang, set {_SGLANG_HYBRID} beside your flags"
        )
    if head:
        if generation is generations.Generation.V1:
            raise click.UsageError(V1_HYBRID_FAULT)
        generation = generations.Generation.V2
    replaying.check_corpus_flags(namespace, no_corpus, log)
    replaying.check_report_path(report, log)
    if server:
        warn_unused(given, "--server measures it")
    if as_json:
        warn_unused(["verbose"], "--json has all the figures")
    assumed = [f"--{name.replace('_', '-')}" for name in given if not (server or is_given(name))]
    targets: list[Any] = [SGLANG] if tree else [generation] if generation else likely_targets()
    with read_log(log, needs_text=bool(report)) as requests:
        if requests.response_tokens == requests.requests:
            raise ReplayError(f"every response in {log.name} is one token: there is none to draft")
        user_count, remarks = requests.user_count, []
        if users := replaying.describe_users(log, requests):
            remarks.append(f"{users} {_POOLED if namespace else _APART}")
            note(remarks[0])
            requests = requests if namespace else requests.with_users_apart()
        sharing = wording.Sharing.choose(namespace, requests.has_tenants)
        if server:
            costs = measure_costs(server, concurrency, requests.prompt_tokens // requests.requests)
            note(f"measured {costs.flags()}")
        else:
            costs = Costs(concurrency, **given)
        costs = dataclasses.replace(
            costs, prompt_ratio=requests.new_prompt_tokens / requests.response_tokens
        )
        with replaying.private_daemon() as daemon_name:
            trials = Trials(daemon_name, requests)
            has_details = verbose or as_json or report is not None
            surveys = trials.survey(targets, k_max, concurrency, not no_corpus, has_details)
            advice = [trials.advise(surveys, target, costs) for target in targets]
            shares = requests.has_tenants and not no_corpus
            tenants = trials.compare_tenants(advice[0]) if shares and has_details else []
            summary = wording.summarize(advice, sharing, assumed)
            if head:
                summary = wording.advise_hybrid(advice[0], head, sharing)
            details = list(wording.explain(advice, tenants, assumed))
            if as_json:
                skipped = {"skipped_records": log.bad_records} if log.on_bad else {}
                result = {
                    "requests": requests.requests,
                    "users": user_count,
                    **skipped,
                    **wording.as_json(advice, surveys, tenants, sharing),
                    **({"hybrid_flags": wording.as_text(summary[-1:], "")} if head else {}),
                }
                click.echo(json.dumps(result, indent=2))
            else:
                if verbose:  # This comes first, since scripts take the last line as the flags.
                    size = (
                        f"{requests.requests:,} requests, of {requests.response_tokens:,} tokens."
                    )
                    tables: list[wording.Part] = [size, wording.tree_table(surveys), *details]
                    click.echo(wording.as_text(tables, "\n\n") + "\n")
                click.echo(wording.as_text(summary, "\n"))
            if report:
                best = max((each.best() for each in advice), key=lambda estimate: estimate.speedup)
                parts: list[wording.Part] = [*summary, *remarks, *details]
                write_report(report, log, trials.replay(best), surveys, parts, best.drafter.label)
                note(f"wrote {report}")

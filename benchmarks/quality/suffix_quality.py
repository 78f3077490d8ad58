"""Compare the `suffix` drafter's tokens per step with Arctic Inference's and vLLM's."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Final

import click

from benchmarks.peers.arctic_peer import DEFAULTS, TUNED, ArcticProposer
from benchmarks.support.common import (
    Figure,
    print_heading,
    print_row,
    report,
    running_daemon,
    traces_argument,
)
from benchmarks.support.decoding import DEFAULT, FULL, decode, new_daemon_client, tokens_per_step
from benchmarks.support.workloads import Workloads, load_workloads
from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.cli.replay.figures import Counts
from ngramd.cli.tune.vllm_suffix.proposer import VllmSuffixProposer
from ngramd.shm import Client, DraftOptions
from ngramd.shm.admin.private_daemon import PrivateDaemon

ENGINES: Final = 4
SAMPLES_AT_ONCE: Final = 8
NO_CORPUS: Final = DraftOptions(drafter="suffix", min_confidence=0)

Requests = Sequence[RecordedRequest]


def decode_ours(requests: Requests, options: DraftOptions, concurrency: int = 1) -> Counts:
    with new_daemon_client() as timed:
        return decode(timed.client, requests, options, concurrency)


def print_rates(title: str, results: list[Counts]) -> list[float]:
    rates = [tokens_per_step(counts) for counts in results]
    drafted = geometric_mean(counts.drafted_tokens / counts.steps for counts in results)
    print_row(title, *(f"{rate:.3f}" for rate in (*rates, geometric_mean(rates))), f"{drafted:.2f}")
    return rates


def compare_with_peers(workloads: Workloads) -> Iterator[Figure]:
    traces = workloads.values()
    print_heading("drafter", *workloads, "mean", "drafted per step")
    their_default, tuned = (
        print_rates(title, [decode(ArcticProposer(settings), trace) for trace in traces])
        for title, settings in (("Arctic, defaults", DEFAULTS), ("Arctic, tuned", TUNED))
    )
    print_rates("vLLM's `suffix`, no corpus", [decode(VllmSuffixProposer(0), t) for t in traces])
    vllm = print_rates("vLLM's `suffix`", [decode(VllmSuffixProposer(), t) for t in traces])
    print_rates("`suffix`, no namespace", [decode_ours(trace, NO_CORPUS) for trace in traces])
    default_counts = [decode_ours(trace, DEFAULT) for trace in traces]
    default = print_rates("`suffix`, defaults", default_counts)
    best = print_rates("`suffix`, `min_confidence` 0", [decode_ours(t, FULL) for t in traces])
    gains = [ours / theirs for ours, theirs in zip(best, tuned, strict=True)]
    yield Figure("`min_confidence` 0 over tuned Arctic", geometric_mean(gains), lowest=1.09)
    yield Figure("the same, on the worst trace", min(gains), lowest=1.03)
    yield Figure("the same over vLLM's `suffix`", geometric_mean(best) / geometric_mean(vllm))
    for title, others, lowest in (
        ("Arctic's", their_default, 1),
        ("vLLM's `suffix`", vllm, 1),
        ("our best", best, 0.95),
    ):
        ratio = geometric_mean(default) / geometric_mean(others)
        yield Figure(f"defaults over {title}", ratio, lowest=lowest)
    drafted = mean(counts.drafted_tokens / counts.steps for counts in default_counts)
    yield Figure("tokens drafted per step with defaults, the traces' plain mean", drafted, 5)
    if rollouts := workloads.get("rollouts"):
        ours = tokens_per_step(decode_ours(rollouts, FULL, SAMPLES_AT_ONCE))
        theirs = tokens_per_step(decode(ArcticProposer(TUNED), rollouts, FULL, SAMPLES_AT_ONCE))
        title = f"`rollouts` at concurrency 8, {ours:.3f} over tuned Arctic's {theirs:.3f}"
        yield Figure(title, ours / theirs, lowest=1.05)
        theirs = tokens_per_step(decode(VllmSuffixProposer(), rollouts, FULL, SAMPLES_AT_ONCE))
        yield Figure(f"the same over vLLM's {theirs:.3f}", ours / theirs)


def rate_of_engines(requests: Requests, daemons: int) -> float:
    """The engines take the requests in turn."""
    with contextlib.ExitStack() as stack:
        names = [stack.enter_context(PrivateDaemon(2)).name for _ in range(daemons)]
        clients = [
            stack.enter_context(Client.connect(names[number % daemons], None))
            for number in range(ENGINES)
        ]
        turns = enumerate(requests)
        return tokens_per_step(*(decode(clients[n % ENGINES], [one]) for n, one in turns))


def rate_after_restart(requests: Requests, is_warm: bool) -> float:
    """The daemon restarts before the last quarter of the requests, and only those count."""
    restart = len(requests) * 3 // 4
    with tempfile.TemporaryDirectory() as folder:
        for part in (requests[:restart], requests[restart:])[not is_warm :]:
            with running_daemon(2, state_dir=folder) as name, Client.connect(name, None) as client:
                counts = decode(client, part)
    return tokens_per_step(counts)


def print_sharing(workloads: Workloads) -> None:
    print_heading("", *workloads, "mean")
    for title, measure in (
        ("four engines, four daemons", partial(rate_of_engines, daemons=ENGINES)),
        ("four engines, one daemon", partial(rate_of_engines, daemons=1)),
        ("after a cold restart", partial(rate_after_restart, is_warm=False)),
        ("after a warm restart", partial(rate_after_restart, is_warm=True)),
    ):
        rates = [measure(trace) for trace in workloads.values()]
        print_row(title, *(f"{rate:.3f}" for rate in (*rates, geometric_mean(rates))))


@click.command(help=__doc__)
@traces_argument
@click.option("--tokenizer", help="Another than the one that the scorer was fitted with.")
@click.option("--sharing/--no-sharing", default=True, help="Also measure what sharing gains.")
def main(traces: Path, tokenizer: str | None, sharing: bool) -> None:
    workloads = load_workloads(traces, tokenizer)
    figures = list(compare_with_peers(workloads))
    click.echo()
    if sharing:
        print_sharing(workloads)
        click.echo()
    report(figures)


if __name__ == "__main__":
    main()

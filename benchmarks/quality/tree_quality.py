"""Compare our trees' tokens per step with SGLang's at the same size, and with our chains."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any, Final

import click

from benchmarks.peers.sglang_peer import SglangCorpus
from benchmarks.support.common import Figure, print_heading, print_row, report, traces_argument
from benchmarks.support.decoding import FULL, K, decode, new_daemon_client, tokens_per_step
from benchmarks.support.workloads import TOKENIZERS, Workloads, load_workloads
from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.shm import DraftOptions

TREES: Final = dataclasses.replace(FULL, tree=True)
NODES: Final = (K, 12, 16, 32)


def our_rate(trace: Sequence[RecordedRequest], options: DraftOptions, k: int) -> float:
    with new_daemon_client(1) as timed:
        return tokens_per_step(decode(timed.client, trace, options, k=k))


def sglangs_rate(trace: Sequence[RecordedRequest], k: int) -> float:
    corpus: Any = SglangCorpus(k)
    with contextlib.closing(corpus):
        return tokens_per_step(decode(corpus, trace, TREES, k=k))


def compare(workloads: Workloads, k: int, usual: int, title: str, chains: bool) -> list[float]:
    """Return each trace's gain over SGLang. The mean is of the first `usual` traces."""

    def show(label: str, values: list[float]) -> list[float]:
        cells = [*values[:usual], geometric_mean(values[:usual]), *values[usual:]]
        print_row(f"{title}: {label}", *(f"{cell:.3f}" for cell in cells))
        return values

    traces = workloads.values()
    if chains:
        show("our chain", [our_rate(trace, FULL, k) for trace in traces])
    ours = show("our tree", [our_rate(trace, TREES, k) for trace in traces])
    theirs = show("SGLang's", [sglangs_rate(trace, k) for trace in traces])
    return show("ours over SGLang's", [a / b for a, b in zip(ours, theirs, strict=True)])


def measure(traces: Path, nodes: Sequence[int], tokenizers: Sequence[str]) -> Iterator[Figure]:
    usual = len(list(traces.glob("*.jsonl")))
    workloads = load_workloads(traces, more=True)
    print_heading("", *list(workloads)[:usual], "mean", *list(workloads)[usual:])
    for k in nodes:
        gains = compare(workloads, k, usual, f"{k} nodes", chains=True)
        mean_min, each_min = (1.10, 1.03) if k == K else (1, 1)
        yield Figure(f"{k} nodes, the mean", geometric_mean(gains[:usual]), lowest=mean_min)
        yield Figure(f"{k} nodes, the worst trace", min(gains[:usual]), lowest=each_min)
        if gains[usual:]:
            yield Figure(f"{k} nodes, the worst of `more`", min(gains[usual:]), lowest=1)
    for tokenizer in tokenizers:
        gains = compare(load_workloads(traces, tokenizer, more=True), K, usual, tokenizer, False)
        yield Figure(f"{K} nodes under {tokenizer}, the worst of all", min(gains), lowest=1)
    click.echo()


@click.command(help=__doc__)
@traces_argument
@click.option("--nodes", type=int, multiple=True, default=NODES, show_default=True)
@click.option("--tokenizer", "tokenizers", multiple=True, default=TOKENIZERS[1:], show_default=True)
def main(traces: Path, nodes: Sequence[int], tokenizers: Sequence[str]) -> None:
    report(list(measure(traces, nodes, tokenizers)))


if __name__ == "__main__":
    main()

"""Step more `suffix` requests than two workers can draft for, beside an engine with a few."""

import gc
import multiprocessing
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Final

import click
import numpy as np

from benchmarks.support.common import Figure, report, running_daemon, traces_argument
from benchmarks.support.mixed_traffic import Engine, Text, endlessly, load_mix
from benchmarks.support.stepping import PAUSE_S
from ngramd.shm import Client
from ngramd.shm.admin.control import read_status
from ngramd.shm.segment.mapping import Segment

LARGE_BATCH: Final = 4096
SMALL_BATCH: Final = 4
LARGE_PAUSE_S: Final = 0.015
STEPS: Final = 150
_STEPS_ALONE: Final = 300


def run_small_engine(name: str, texts: Sequence[Text], pipe: Connection) -> None:
    """Send the ns of some steps alone, and then of those between two messages."""
    with Client.connect(name) as client:
        engine = Engine(client, endlessly(texts), SMALL_BATCH)
        gc.freeze()
        pipe.send([engine.step(PAUSE_S)[1] for _ in range(_STEPS_ALONE)])
        pipe.recv()
        times_ns = []
        while not pipe.poll():
            times_ns.append(engine.step(PAUSE_S)[1])
        pipe.send(times_ns)


def measure(name: str, texts: Sequence[Text]) -> Iterator[Figure]:
    pipe, its_pipe = multiprocessing.Pipe()
    context = multiprocessing.get_context("fork")
    context.Process(target=run_small_engine, args=(name, texts, its_pipe), daemon=True).start()
    alone_ns = pipe.recv()
    with Client.connect(name) as client:
        engine = Engine(client, endlessly(texts), LARGE_BATCH)
        engine.prefill(Segment.attach(name))
        gc.freeze()
        pipe.send("start")
        has_draft, large_ns = np.zeros((STEPS, LARGE_BATCH), np.bool_), np.zeros(STEPS)
        for step in range(STEPS):
            drafts, large_ns[step] = engine.step(LARGE_PAUSE_S)
            has_draft[step] = list(map(bool, drafts))
        pipe.send("stop")
        beside_ns = pipe.recv()
        hurried = read_status(name).hurried
    shares = 100 * has_draft.mean(1)
    yield Figure("% of rows with no draft in any step", 100 * np.mean(~has_draft.any(0)), 1)
    yield Figure("% of rows with a draft in the median step", np.median(shares), lowest=50)
    yield Figure("the same in the worst step", shares.min())
    yield Figure("hurried drafts per step", hurried / STEPS)
    yield Figure("the large engine's tokens per step", engine.tokens / engine.row_steps)
    yield Figure("the large engine's median ms", np.median(large_ns) / 1e6, 8)
    yield Figure("the small engine's p90 ms, alone", np.percentile(alone_ns, 90) / 1e6)
    yield Figure("the small engine's p90 ms, beside it", np.percentile(beside_ns, 90) / 1e6, 3)


@click.command(help=__doc__)
@traces_argument
def main(traces: Path) -> None:
    texts = load_mix(traces)
    with running_daemon(2) as name:
        figures = list(measure(name, texts))
    report(figures)


if __name__ == "__main__":
    main()

"""Open long prompts inside a step, as after a prefix-cache hit, beside running requests."""

import gc
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Final

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks.support.common import (
    Figure,
    cut_windows,
    load_text,
    report,
    running_daemon,
    traces_argument,
)
from benchmarks.support.decoding import FULL
from benchmarks.support.mixed_traffic import Engine, Running, Text, endlessly, load_mix
from benchmarks.support.stepping import PAUSE_S
from ngramd.shm import Client
from ngramd.shm.admin.control import read_status
from ngramd.shm.segment.mapping import Segment

BATCH: Final = 32
PROMPTS: Final = 8
PROMPT_LEN: Final = 1 << 17
ROUNDS: Final = 15
STEPS: Final = 100  # In a round, with the prompts and without. Enough to send and index them.
_RESPONSE_LEN: Final = 1024  # More than those steps can reach.


def time_steps(client: Client, engine: Engine, long_texts: NDArray[np.int32]) -> list[int]:
    """The first step's ns take in each `open`. The prompts are lists, as vLLM's V1 runner has."""
    prompts = long_texts[:, :PROMPT_LEN].tolist()
    gc.freeze()
    times_ns = []
    for step in range(STEPS):
        engine.refill()
        time.sleep(PAUSE_S)
        began_ns = time.perf_counter_ns()
        for prompt, tokens in () if step else zip(prompts, long_texts, strict=True):
            handle = client.open(prompt, FULL, borrow=True)
            engine.rows.append(Running(handle, Text(tokens, PROMPT_LEN)))
        opening_ns = time.perf_counter_ns() - began_ns
        drafts, elapsed_ns = engine.propose()
        times_ns.append(opening_ns + elapsed_ns)
        engine.verify(drafts)
    while len(engine.rows) > BATCH:
        client.finish(engine.rows.pop().handle)
    return times_ns


def measure(client: Client, name: str, traces: Path) -> Iterator[Figure]:
    text, rng = load_text(traces), np.random.default_rng(0)
    engine = Engine(client, endlessly(load_mix(traces)), BATCH)
    engine.prefill(Segment.attach(name))
    quiet_ns, loaded_ns, missed = [], [], 0
    for _ in range(ROUNDS):
        long_texts = cut_windows(text, PROMPTS, PROMPT_LEN + _RESPONSE_LEN, rng)
        quiet_ns += time_steps(client, engine, long_texts[:0])
        missed -= read_status(name).timeouts
        loaded_ns.append(time_steps(client, engine, long_texts))
        missed += read_status(name).timeouts
    quiet_ms = float(np.median(quiet_ns)) / 1e6
    added_ms = np.median(loaded_ns, axis=0) / 1e6 - quiet_ms
    yield Figure("the median step with no long prompt, ms", quiet_ms)
    yield Figure("added to the step that opens them, ms", added_ms[0], 1)
    yield Figure("the most added to a later step, ms", added_ms[1:].max(), 1)
    yield Figure("added to the last step, ms", added_ms[-1])
    yield Figure("drafts that missed a deadline", missed, 0)


@click.command(help=__doc__)
@traces_argument
def main(traces: Path) -> None:
    with running_daemon(2) as name, Client.connect(name) as client:
        figures = list(measure(client, name, traces))
    report(figures)


if __name__ == "__main__":
    main()

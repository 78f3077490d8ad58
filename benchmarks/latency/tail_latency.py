"""Compare a step's p99 with its median: alone, and with other things going on."""

import collections
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Final

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks.latency.round_trip import round_trips_us
from benchmarks.support.common import (
    DAEMON_NAME,
    load_text,
    print_heading,
    print_row,
    running_daemon,
    traces_argument,
)
from benchmarks.support.decoding import DEFAULT
from benchmarks.support.stepping import NGRAM, PAUSE_S, Stepper
from ngramd.shm import Client, DraftOptions

SHAPE: Final = (16, 2048)
STEPS: Final = 2000
ENGINES: Final = 4
TAIL_RATIO_MAX: Final = 3
LONG_PROMPT_LEN: Final = 128 * 1024
STEPS_PER_LONG_PROMPT: Final = 200

Text = NDArray[np.int32]


def alone(text: Text, options: DraftOptions, pause_s: float, name: str = DAEMON_NAME) -> list[int]:
    with Client.connect(name, None) as client:
        return Stepper(client, name, text, SHAPE, STEPS, options).run(STEPS, pause_s)


def with_long_prompts(text: Text, options: DraftOptions, pause_s: float) -> list[int]:
    with Client.connect(DAEMON_NAME, None) as client:
        arrived: collections.deque[int] = collections.deque()

        def let_one_arrive(step: int) -> None:
            if step % STEPS_PER_LONG_PROMPT == 0:
                arrived.append(client.open(text[step : step + LONG_PROMPT_LEN], options))
            if len(arrived) > 2:
                client.finish(arrived.popleft())

        stepper = Stepper(client, DAEMON_NAME, text, SHAPE, STEPS, options)
        return stepper.run(STEPS, pause_s, let_one_arrive)


def with_other_engines(text: Text, options: DraftOptions, pause_s: float) -> list[int]:
    with ProcessPoolExecutor(ENGINES, multiprocessing.get_context("fork")) as pool:
        engines = [pool.submit(alone, text[n * 1000 :], options, pause_s) for n in range(ENGINES)]
        return [time_ns for engine in engines for time_ns in engine.result()]


def during_snapshots(text: Text, options: DraftOptions, pause_s: float) -> list[int]:
    """The corpus is full, and changes enough to be saved every second."""
    with Client.connect(DAEMON_NAME, None) as client:

        def store(response: list[int]) -> None:
            request = client.open([], DraftOptions(drafter="suffix", namespace="filling"))
            client.propose([request], [response], 0)
            client.finish(request)

        for start in range(0, len(text), 60):
            store(text[start : start + 300].tolist())

        def change_corpus(step: int) -> None:
            if step % 100 == 0:
                store([step])

        stepper = Stepper(client, DAEMON_NAME, text, SHAPE, STEPS, options)
        return stepper.run(STEPS, pause_s, change_corpus)


SCENES: Final[dict[str, tuple[Callable[[Text, DraftOptions, float], list[int]], float]]] = {
    "back to back": (alone, 0),
    "paced": (alone, PAUSE_S),
    "paced, while 128k-token prompts arrive": (with_long_prompts, PAUSE_S),
    "paced, four engines": (with_other_engines, PAUSE_S),
    "paced, during snapshots": (during_snapshots, PAUSE_S),
}


@click.command(help=__doc__)
@traces_argument
@click.option("--workers", default=2, show_default=True)
@click.option("--busy-poll", is_flag=True)
def main(traces: Path, workers: int, busy_poll: bool) -> None:
    text, missed = load_text(traces), 0
    print_heading("", "`ngram` median", "p99", "ratio", "`suffix` median", "p99", "ratio")
    for title, (scene, pause_s) in SCENES.items():
        cells = []
        for options in (NGRAM, DEFAULT):
            with tempfile.TemporaryDirectory() as folder:
                saving = {"state_dir": folder, "snapshot_interval_s": 1}
                settings = saving if scene is during_snapshots else {}
                with running_daemon(workers, busy_poll=busy_poll, **settings):
                    median, p99 = np.percentile(scene(text, options, pause_s), [50, 99]) / 1000
            missed += p99 > TAIL_RATIO_MAX * median
            cells += [f"{figure:.1f}" for figure in (median, p99, p99 / median)]
        print_row(title, *cells)
    median, p99 = round_trips_us(STEPS, False, PAUSE_S)
    click.echo(
        f"\nA bare paced round trip, spinning: median {median:.1f}, p99 {p99:.1f}. All in µs."
    )
    if missed:
        raise click.ClickException(f"{missed} p99(s) are above {TAIL_RATIO_MAX} times the median")


if __name__ == "__main__":
    main()

"""How long a forget takes in a full 2 GiB corpus: when idle, and under steady traffic and expiry.

The responses' ages are spread evenly over the retention, so they expire as fast as the traffic
brings new ones. Both daemons have a state folder, and the default interval between saves.
"""

import contextlib
import itertools
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Final

import click
import numpy as np
import psutil
from numpy.typing import NDArray

from benchmarks.support.common import Figure, load_text, report, running_daemon, traces_argument
from ngramd.daemon.corpus.persistence.snapshot import encode, write_atomically
from ngramd.daemon.corpus.store.batch import RECORD, Batch, now_ms
from ngramd.daemon.corpus.store.headers import FINISHED
from ngramd.shm import Client, DraftOptions
from ngramd.shm.admin.control import read_status
from ngramd.shm.admin.corpus import forget_namespace

CORPUS_BYTES: Final = 2 << 30
RESPONSE_LEN: Final = 400
RESPONSES: Final = 170_000  # They fill about 95% of it.
RETENTION_S: Final = 300
FORGETS: Final = 5
_TENANTS: Final = 100  # Each forget takes one.
_FRAME_RESPONSES: Final = 500
_BATCH, _STEP_TOKENS = 256, 10
_PAUSE_S: Final = 7.0  # Between two forgets, so that they meet saves and expiry at any stage.


def responses_of(text: NDArray[np.int32], count: int) -> Iterator[NDArray[np.int32]]:
    """Yield `count` responses at a time, under shuffled ids, so that the text is always new."""
    rng = np.random.default_rng()
    while True:
        start = rng.integers(len(text) - count * RESPONSE_LEN)
        ids = rng.permutation(text.max() + 1).astype(np.int32)
        yield ids[text[start : start + count * RESPONSE_LEN]].reshape(count, RESPONSE_LEN)


def stored_batches(text: NDArray[np.int32]) -> Iterator[Batch]:
    names, newest_ms = [f"tenant {number}" for number in range(_TENANTS)], now_ms()
    firsts = range(0, RESPONSES, _FRAME_RESPONSES)
    for first, texts in zip(firsts, responses_of(text, _FRAME_RESPONSES), strict=False):
        records = np.zeros(_FRAME_RESPONSES, RECORD)
        records["id"] = numbers = np.arange(first, first + _FRAME_RESPONSES)
        records["began_ms"] = newest_ms - (RESPONSES - numbers) * RETENTION_S * 1000 // RESPONSES
        records["namespace"], records["length"] = numbers % _TENANTS, RESPONSE_LEN
        records["marks"] = FINISHED
        yield Batch(names, records, texts.ravel())


@contextlib.contextmanager
def steady_traffic(name: str, text: NDArray[np.int32]) -> Iterator[None]:
    step_s, stop = (
        _BATCH * _STEP_TOKENS * RETENTION_S / (RESPONSES * RESPONSE_LEN),
        threading.Event(),
    )
    options = [DraftOptions(drafter="suffix", namespace=f"tenant {n}") for n in range(_TENANTS)]

    def run() -> None:
        due_s, turns = time.monotonic(), itertools.cycle(options)
        with Client.connect(name) as client:
            for texts in itertools.takewhile(
                lambda _: not stop.is_set(), responses_of(text, _BATCH)
            ):
                requests = [client.open([], next(turns)) for _ in texts]
                for start in range(0, RESPONSE_LEN, _STEP_TOKENS):
                    client.propose(requests, texts[:, start : start + _STEP_TOKENS], 8)
                    due_s += step_s
                    time.sleep(max(due_s - time.monotonic(), 0))
                for request in requests:
                    client.finish(request)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def time_forgets(name: str) -> list[float]:
    times_s = []
    for number in range(FORGETS):
        time.sleep(_PAUSE_S)
        began_s = time.perf_counter()
        assert forget_namespace(name, f"tenant {number}").namespaces
        times_s.append(time.perf_counter() - began_s)
    return times_s


@contextlib.contextmanager
def full_daemon(text: NDArray[np.int32], retention_s: int | None) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        write_atomically(Path(folder, "corpus.snapshot"), encode(stored_batches(text)))
        settings = {"corpus_bytes": CORPUS_BYTES, "state_dir": folder, "retention_s": retention_s}
        with running_daemon(1, **settings) as name:
            supervisor = psutil.Process(read_status(name).pid)
            while retention_s is None and supervisor.cpu_percent(1) > 3:
                pass  # It is gathering the corpus into huge pages, so it is not idle yet.
            yield name


@click.command(help=__doc__)
@traces_argument
def main(traces: Path) -> None:
    text = load_text(traces)
    with full_daemon(text, None) as name:
        idle_s = statistics.median(time_forgets(name))
    with full_daemon(text, RETENTION_S) as name, steady_traffic(name, text):
        before, began_s = read_status(name), time.monotonic()
        loaded_s = time_forgets(name)
        after, elapsed_s = read_status(name), time.monotonic() - began_s
    median_s, longest_s = statistics.median(loaded_s), max(loaded_s)
    report(
        [
            Figure("s for a forget, when idle", idle_s),
            Figure(
                "tokens stored a second", (after.stored_tokens - before.stored_tokens) / elapsed_s
            ),
            Figure("the corpus's fill under load", after.corpus.fill, lowest=0.8),
            Figure(f"the median under load, {median_s:.1f} s, over that", median_s / idle_s, 2),
            Figure(f"the longest, {longest_s:.1f} s, over that", longest_s / idle_s, 2),
        ]
    )


if __name__ == "__main__":
    main()

"""Break a step into its parts, beside a bare round trip."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import click
import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from benchmarks.latency.round_trip import round_trips_us
from benchmarks.latency.rounds import K
from benchmarks.support.common import (
    Figure,
    load_text,
    print_heading,
    print_row,
    report,
    running_daemon,
    traces_argument,
)
from benchmarks.support.stepping import PAUSE_S, Stepper
from ngramd.shm import Client

SHAPES: Final = ((1, 550), (32, 2048))
STEPS: Final = 50  # Few enough for a history to keep near its stated length.
ROUNDS: Final = 20
_REPLY_WAIT_NS: Final = 2000  # For each request: long enough for its reply.
_ABOVE_FLOOR_US_MAX: Final = 3


def time_parts(stepper: Stepper) -> list[int]:
    """One step's calls apart from each other, then a whole step, less the clock's own time."""
    submit, collect = stepper.client.submit, stepper.client.collect
    requests, new_tokens, clock = stepper.requests, stepper.next_tokens(), time.perf_counter_ns
    before_ns, began_ns = clock(), clock()
    submit(requests, new_tokens, K)
    encoded_ns = clock()
    while (waited_ns := clock()) < encoded_ns + _REPLY_WAIT_NS * len(requests):
        pass
    drafts = collect()
    decoded_ns = clock()
    drafts.tolist()
    spans_ns = [encoded_ns - began_ns, decoded_ns - waited_ns, clock() - decoded_ns]
    spans_ns.append(stepper.step_ns())
    return [span_ns - (began_ns - before_ns) for span_ns in spans_ns]


def median_us(
    name: str, text: NDArray[np.int32], shape: tuple[int, int], step: Callable[[Stepper], Any]
) -> Any:
    times_ns = []
    with Client.connect(name, None) as client:
        for _ in range(ROUNDS):
            stepper = Stepper(client, name, text, shape, 2 * STEPS)
            times_ns += [step(stepper) for _ in range(STEPS)]
            stepper.finish()
    return np.median(times_ns, axis=0) / 1000


def after_pause(pauses_s: tuple[float, float]) -> Callable[[Stepper], int]:
    rng = np.random.default_rng(0)

    def step(stepper: Stepper) -> int:
        time.sleep(rng.uniform(*pauses_s))
        return stepper.step_ns()

    return step


def _broadcast_as(rank: int, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    medians_us = []
    for batch, _ in SHAPES:
        tensor, times_ns = torch.zeros((batch, K), dtype=torch.int32), []
        for _ in range(ROUNDS * STEPS):
            dist.barrier()
            began_ns = time.perf_counter_ns()
            dist.broadcast(tensor, 0)
            times_ns.append(time.perf_counter_ns() - began_ns)
        medians_us.append(np.median(times_ns) / 1000)
    if rank == 0:
        np.save(f"{folder}/medians.npy", medians_us)
    dist.destroy_process_group()


def broadcast_us() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_broadcast_as, (folder,), 2)  # type: ignore[attr-defined,no-untyped-call]
        return np.load(f"{folder}/medians.npy")


def print_floor() -> float:
    """Return a bare spinning round trip."""
    print_heading("bare round trip", "median", "p99")
    medians_us = []
    for title, arguments in (
        ("spinning, back to back", (20_000, False, 0)),
        ("spinning, paced", (400, False, PAUSE_S)),
        ("through a futex, back to back", (20_000, True, 0)),
        ("through a futex, paced", (400, True, PAUSE_S)),
    ):
        times_us = round_trips_us(*arguments)
        medians_us.append(times_us[0])
        print_row(title, *(f"{us:.2f}" for us in times_us))
    return medians_us[0]


@click.command(help=__doc__)
@traces_argument
def main(traces: Path) -> None:
    floor_us, text = print_floor(), load_text(traces)
    rows: dict[str, Any] = {}

    def measure(name: str, step: Callable[[Stepper], Any]) -> Any:
        return np.array([median_us(name, text, shape, step) for shape in SHAPES])

    with running_daemon(1) as name:
        encode_us, decode_us, lists_us, whole_us = measure(name, time_parts).T
        rows["`submit`: check, append and send"] = encode_us
        rows["`collect`, once the replies are there: cut and pack"] = decode_us
        rows["`tolist`"] = lists_us
        rows["**`propose` and `tolist`, back to back**"] = whole_us
        rows["paced, with the worker waking ahead"] = measure(name, after_pause((PAUSE_S, PAUSE_S)))
        rows["irregular, with the worker to wake"] = measure(name, after_pause((0.001, 0.009)))
    with running_daemon(1, busy_poll=True) as name:
        rows["irregular, with `--busy-poll`"] = measure(name, after_pause((0.001, 0.009)))
    rows["a gloo broadcast to a second rank"] = broadcast_us()
    click.echo()
    print_heading("", *("{} x {}".format(*shape) for shape in SHAPES))
    for title, times_us in rows.items():
        print_row(title, *(f"{us:.2f}" for us in times_us))
    click.echo()
    title = "µs of a one-request step above a bare spinning round trip"
    report([Figure(title, whole_us[0] - floor_us, _ABOVE_FLOOR_US_MAX)])


if __name__ == "__main__":
    main()

"""The tokens per second that one log carries, and their cost to host and server. It needs root.

Every host reads all of the log, so the limit is what one host can take in. A host is frozen while
the log is filled with what other hosts would write, and is timed as it catches up.
"""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Final

import click
import numpy as np
import psutil
from numpy.typing import NDArray

from benchmarks.support.common import load_text, print_heading, print_row, traces_argument
from benchmarks.support.fleet_servers import Valkey, leave_the_network, log_actors, running_ray
from ngramd.daemon.corpus.store.batch import RECORD, Batch, now_ms
from ngramd.daemon.corpus.store.headers import FINISHED
from ngramd.daemon.fleet.address import FleetAddress
from ngramd.daemon.fleet.entries import ENTRY_VERSION
from ngramd.daemon.fleet.log import CHUNKS, RESPONSES, Orders
from ngramd.daemon.supervisor.fleet_member import open_log
from ngramd.shm import PrivateDaemon
from ngramd.shm.admin.control import read_status

BATCH: Final = 64  # Of each host.
STEP_TOKENS: Final = 3
RESPONSE_LEN: Final = 300
HOSTS: Final = 50
TOKENS: Final = HOSTS * BATCH * RESPONSE_LEN
_IDLE_S: Final = 5.0


def entries_of(topic: str, texts: NDArray[np.int32]) -> Iterator[bytes]:
    """Make an entry of each host's chunks in a step, or of each whole response."""
    rows, length, began_ms = (
        *((BATCH, STEP_TOKENS) if topic == CHUNKS else (1, RESPONSE_LEN)),
        now_ms(),
    )
    for offset in range(0, RESPONSE_LEN, length):
        for first in range(0, len(texts), rows):
            marks = FINISHED if topic == RESPONSES else 0
            records = [(first + row, began_ms, 0, offset, length, marks) for row in range(rows)]
            tokens = texts[first : first + rows, offset : offset + length].ravel()
            yield (
                ENTRY_VERSION + bytes(8) + Batch([topic], np.array(records, RECORD), tokens).frame()
            )


def cpu_s(process: psutil.Process) -> float:
    threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def measure(title: str, url: str, server: psutil.Process | None, texts: NDArray[np.int32]) -> None:
    log = open_log(FleetAddress.parse(url))
    with PrivateDaemon(1, fleet=url) as daemon:
        children = psutil.Process(read_status(daemon.name).pid).children()
        (member,) = (child for child in children if child.nice() > 0)
        while read_status(daemon.name).fleet.lag_s > 0.2:  # type: ignore[union-attr]
            time.sleep(0.1)
        server = server or psutil.Process(log_actors().pop())
        for topic in (RESPONSES, CHUNKS):
            member.suspend()
            entries = list(entries_of(topic, texts))
            log.carry_out(Orders(appends=[(topic, entry) for entry in entries]))
            wanted = read_status(daemon.name).stored_tokens + TOKENS
            before = np.array([time.monotonic(), cpu_s(member), cpu_s(server)])
            member.resume()
            while read_status(daemon.name).stored_tokens < wanted:
                time.sleep(0.005)
            wall_s, *spent_s = [time.monotonic(), cpu_s(member), cpu_s(server)] - before
            sizes = f"{TOKENS / wall_s:,.0f}", f"{sum(map(len, entries)) / TOKENS:.1f}"
            print_row(f"{title}, {topic}", *sizes, *(f"{s / TOKENS * 1e9:.0f}" for s in spent_s))
        time.sleep(_IDLE_S)
        before = np.array([cpu_s(member), cpu_s(server)])
        time.sleep(_IDLE_S)
        idle = ([cpu_s(member), cpu_s(server)] - before) / _IDLE_S
        print_row(f"{title}, idle", "", "", *(f"{cores:.2%} of a core" for cores in idle))


@click.command(help=__doc__)
@traces_argument
def main(traces: Path) -> None:
    texts = np.resize(load_text(traces), (HOSTS * BATCH, RESPONSE_LEN))
    leave_the_network()
    print_heading(
        "", "tokens per second", "bytes per token", "host, ns per token", "server, for each host"
    )
    with contextlib.closing(Valkey()) as valkey:
        measure("Valkey", valkey.url, psutil.Process(valkey.process.pid), texts)
    with running_ray(nodes=1) as ray:
        measure("Ray", f"ray://{ray}", None, texts)


if __name__ == "__main__":
    main()

"""The least that a round trip to another process costs here: one word there, and one back."""

import ctypes
import mmap
import os
import signal
import time
from typing import Annotated, Final

import numpy as np

from ngramd.shm.native.atomics import load_acquire, spin_hint, store_release
from ngramd.shm.native.compiler import compile_entry, kernel
from ngramd.shm.native.libc import futex_wait, futex_wake, monotonic_ns
from ngramd.shm.native.memory import address_of, struct_at
from ngramd.shm.native.structs import Struct, struct

_SLEEP_NS: Final = 1_000_000_000


@struct
class _Word(Struct):
    count: int
    _pad: Annotated[list[int], 15]


@struct
class _Table(Struct):
    ping: _Word
    pong: _Word


@kernel
def _send(word: _Word, count: int, sleeps: bool) -> None:
    store_release(word, "count", count)
    if sleeps:
        futex_wake(address_of(word))


@kernel
def _await(word: _Word, count: int, sleeps: bool) -> None:
    while load_acquire(word, "count") != count:
        if sleeps:
            futex_wait(address_of(word), count - 1, _SLEEP_NS)
        else:
            spin_hint()


def _ping(address: int, count: int, peer_sleeps: bool) -> int:
    table = struct_at(_Table, address)
    began_ns = monotonic_ns()
    _send(table.ping, count, peer_sleeps)
    _await(table.pong, count, False)
    return monotonic_ns() - began_ns


def _pong(address: int, trips: int, sleeps: bool) -> None:
    table = struct_at(_Table, address)
    for count in range(1, trips + 1):
        _await(table.ping, count, sleeps)
        _send(table.pong, count, False)


def round_trips_us(trips: int, peer_sleeps: bool, pause_s: float) -> list[float]:
    """The median and the p99, between two cores. The caller spins for the answer."""
    ping = compile_entry(_ping)
    pong = compile_entry(_pong)
    table = _Table.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Table)))
    address, cpus = ctypes.addressof(table), sorted(os.sched_getaffinity(0))
    if (pid := os.fork()) == 0:
        os.sched_setaffinity(0, cpus[-1:])
        pong(address, trips, peer_sleeps)
        os._exit(0)
    try:
        os.sched_setaffinity(0, cpus[:1])
        times_ns = []
        for count in range(1, trips + 1):
            if pause_s:
                time.sleep(pause_s)
            times_ns.append(ping(address, count, peer_sleeps))
    finally:
        os.sched_setaffinity(0, cpus)
        os.kill(pid, signal.SIGKILL)  # noqa: TID251 - our child, not yet reaped.
        os.waitpid(pid, 0)
    return [float(np.percentile(times_ns, percent)) / 1000 for percent in (50, 99)]

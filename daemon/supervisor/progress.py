"""Show those who wait for a start or a stop that it is getting somewhere."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Final

from ngramd.shm.segment.mapping import Segment

_INTERVAL_S: Final = 0.2


@contextlib.contextmanager
def showing_progress(segment: Segment) -> Iterator[None]:
    """The header's `progress` moves while this thread gets CPU time. Don't fork inside."""
    clock = time.pthread_getcpuclockid(threading.get_ident())
    is_done = threading.Event()

    def show() -> None:
        used_ns = 0
        while not is_done.wait(_INTERVAL_S):
            before_ns, used_ns = used_ns, time.clock_gettime_ns(clock)
            if used_ns > before_ns:
                segment.control.header.progress = time.monotonic_ns()

    thread = threading.Thread(target=show, name="ngramd-progress")
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()

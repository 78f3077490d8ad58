"""Show whoever waits for a start or a stop that the daemon is making progress."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Final

from ngramd.shm.segment.mapping import Segment

_INTERVAL_S: Final = 0.2


@contextlib.contextmanager
def showing_progress(segment: Segment) -> Iterator[None]:
    """Advance the segment's `progress` while this thread gets CPU time. Do not fork inside."""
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

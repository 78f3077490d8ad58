"""Say in the engine's log what its drafts gain, and when its mode changes."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from typing import Final

from ngramd.shm.client.engine_client import EngineClient, Speed

INTERVAL_S: Final = 30.0
_POLL_S: Final = 0.5


@contextlib.contextmanager
def logging_speed(client: EngineClient, logger: logging.Logger) -> Iterator[None]:
    """Log from a thread, so that no step pays for it."""
    stopped, first = threading.Event(), client.read_speed()

    def run() -> None:
        before, next_s = first, time.monotonic() + INTERVAL_S
        while not stopped.wait(_POLL_S):
            now = client.read_speed()
            if now.mode != before.mode:
                logger.info("ngramd is now in mode %s", now.mode)
            elif time.monotonic() < next_s:
                continue
            elif now.with_s > before.with_s:
                logger.info("%s", _describe(before, now))
            before, next_s = now, time.monotonic() + INTERVAL_S

    if first.mode != "on":
        logger.info("ngramd starts in mode %s: `ngramd engine set` switches it", first.mode)
    threading.Thread(target=run, name="ngramd-speed", daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def _describe(before: Speed, now: Speed) -> str:
    ratio = (now.without_s - before.without_s) / (now.with_s - before.with_s)
    verb = "would make" if now.mode == "shadow" else "makes"
    baseline = "its head alone" if now.has_head else "no drafts"
    return (
        f"ngramd {verb} this engine about {ratio:.2f} times as fast as with {baseline}: draft "
        f"length {now.draft_len:.1f}, and each position costs {now.verify_cost:.1%} of a step"
    )

"""Loggers that a repeating fault cannot flood."""

import logging
import time
from dataclasses import dataclass
from typing import Final

WINDOW_S: Final = 60.0
MESSAGES_PER_WINDOW: Final = 5


@dataclass
class _Window:
    ends_s: float = 0.0
    messages: int = 0


class _RateLimit(logging.Filter):
    """Passes a few messages of each kind a minute, and then says how many it dropped."""

    def __init__(self) -> None:
        super().__init__()
        self._windows: dict[object, _Window] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        window = self._windows.setdefault(record.msg, _Window())
        now_s = time.monotonic()
        if now_s >= window.ends_s:
            if (dropped := window.messages - MESSAGES_PER_WINDOW) > 0:
                record.msg = f"{record.msg} ({dropped} more like this were not logged)"
            window.ends_s, window.messages = now_s + WINDOW_S, 0
        window.messages += 1
        return window.messages <= MESSAGES_PER_WINDOW


def rate_limited_logger(name: str) -> logging.Logger:
    limited = logging.getLogger(name)
    limited.addFilter(_RateLimit())
    return limited


logger: Final = rate_limited_logger("ngramd")
events: Final = logging.getLogger("ngramd.events")  # Unlike its parent, it drops no line.

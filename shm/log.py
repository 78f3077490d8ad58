"""Rate-limited loggers: a repeating fault neither floods the log nor hides other faults."""

import logging
import re
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Final

WINDOW_S: Final = 60.0
MESSAGES_PER_WINDOW: Final = 5
KINDS_PER_CALL_SITE: Final = 10  # Further kinds from that call site share one window.
_COMPARED_CHARS: Final = 1000
# What changes between repeats of one fault: quoted text, and words that hold a digit.
_DETAILS: Final = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*"|\w*\d\w*)""")


@dataclass
class _Window:
    """What one kind of message has logged in the current minute."""

    call_site: Hashable
    ends_s: float = 0.0
    passed: list[int] = field(default_factory=list)  # A hash of each message's text.
    dropped: int = 0

    def admits(self, text_hash: int) -> bool:
        """Return whether to log. New texts get extra room, so signal 9 cannot hide signal 11."""
        texts = set(self.passed)
        is_new = text_hash not in texts and len(texts) < MESSAGES_PER_WINDOW
        return is_new or len(self.passed) < MESSAGES_PER_WINDOW


class _RateLimit(logging.Filter):
    """Passes a few messages of each kind per minute, and later reports how many it dropped.

    Messages are of one kind if their texts and exceptions differ only in `_DETAILS`. There is no
    lock, since a fork could inherit it held. A race between threads only miscounts a message.
    """

    def __init__(self) -> None:
        super().__init__()
        self._windows: dict[Hashable, _Window] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        text, now_s = _describe(record), time.monotonic()
        kind = hash((record.levelno, _DETAILS.sub("", text)))
        window = self._windows.get(kind) or self._add(kind, (record.pathname, record.lineno), now_s)
        if now_s >= window.ends_s:
            if window.dropped:
                record.msg = f"{record.msg} ({window.dropped} more like this were not logged)"
            window.ends_s, window.passed, window.dropped = now_s + WINDOW_S, [], 0
        if not window.admits(hash(text)):
            window.dropped += 1
            return False
        window.passed.append(hash(text))
        return True

    def _add(self, kind: Hashable, call_site: Hashable, now_s: float) -> _Window:
        """Return a window for a new kind. Input can make endless kinds, so call sites cap them."""
        shared = self._windows.setdefault(call_site, _Window(None))
        own = {key: one for key, one in self._windows.copy().items() if one.call_site == call_site}
        if len(own) >= KINDS_PER_CALL_SITE:
            oldest = min(own, key=lambda key: own[key].ends_s)
            if now_s < own[oldest].ends_s:
                return shared
            shared.dropped += own[oldest].dropped
            self._windows.pop(oldest, None)
        return self._windows.setdefault(kind, _Window(call_site))


def _describe(record: logging.LogRecord) -> str:
    try:
        text = record.getMessage()[:_COMPARED_CHARS]
        if record.exc_info and (error := record.exc_info[1]):
            text += f" {type(error).__name__}: {str(error)[:_COMPARED_CHARS]}"
    except Exception:  # The handler reports a bad format. A filter would raise into the caller.
        return str(record.msg)[:_COMPARED_CHARS]
    return text


def rate_limited_logger(name: str) -> logging.Logger:
    limited = logging.getLogger(name)
    if not any(isinstance(one, _RateLimit) for one in limited.filters):
        limited.addFilter(_RateLimit())
    return limited


logger: Final = rate_limited_logger("ngramd")
events: Final = logging.getLogger("ngramd.events")  # Unlike `logger`, this drops no line.

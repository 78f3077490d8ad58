"""Say how far a topic is to be trimmed, from the entries that this host has read."""

import collections
from dataclasses import dataclass
from typing import Final

from ngramd.daemon.fleet.log import Cursor, Entry

_STRETCHES: Final = 100  # A topic is trimmed by one of so many parts of a limit at a time.
_ENTRY_OVERHEAD_BYTES: Final = 32


@dataclass
class _Stretch:
    first_ms: int
    newest_ms: int
    size_bytes: int = 0
    last: Cursor = None


class Backlog:
    def __init__(self, bytes_max: int, age_ms_max: int | None) -> None:
        self._bytes_max, self._age_ms_max = bytes_max, age_ms_max or 1 << 62
        self._stretches: collections.deque[_Stretch] = collections.deque()
        self._size_bytes = 0

    def add(self, entry: Entry, time_ms: int) -> None:
        if not self._stretches or self._is_complete(self._stretches[-1], time_ms):
            self._stretches.append(_Stretch(time_ms, time_ms))
        stretch, size_bytes = self._stretches[-1], len(entry.data) + _ENTRY_OVERHEAD_BYTES
        stretch.last, stretch.newest_ms = entry.cursor, max(stretch.newest_ms, time_ms)
        stretch.size_bytes += size_bytes
        self._size_bytes += size_bytes

    def take_excess(self, now_ms: int) -> Cursor:
        """The last entry to go, or None."""
        last = None
        while self._stretches and (
            self._size_bytes > self._bytes_max
            or self._stretches[0].newest_ms <= now_ms - self._age_ms_max
        ):
            stretch = self._stretches.popleft()
            last, self._size_bytes = stretch.last, self._size_bytes - stretch.size_bytes
        return last

    def _is_complete(self, stretch: _Stretch, time_ms: int) -> bool:
        is_large = stretch.size_bytes * _STRETCHES > self._bytes_max
        return is_large or (time_ms - stretch.first_ms) * _STRETCHES > self._age_ms_max

"""List the entries of a topic that this host has read, and say which of them are to go.

The list has no tokens. With it, any host can take a forgotten or expired response out of the log
without reading the log again, so that does not depend on the host that was told to forget.
"""

import collections
import functools
from collections.abc import Callable
from typing import Final, NamedTuple

from ngramd.daemon.corpus.store.layout import NEVER_MS
from ngramd.daemon.fleet.log import Cursor

_ENTRY_OVERHEAD_BYTES: Final = 128  # So that tiny entries do not make the list large.
_EXPIRY_INTERVAL_MS: Final = 500


class Listing(NamedTuple):
    size_bytes: int
    due_ms: int  # When the entry is to go.
    # Of its responses.
    namespaces: tuple[str, ...]
    oldest_ms: int
    newest_ms: int


class Catalog:
    def __init__(self, bytes_max: int = 1 << 62) -> None:
        self._bytes_max, self._size_bytes = bytes_max, 0
        self._next_expiry_ms = NEVER_MS
        self.listings: collections.OrderedDict[Cursor, Listing] = collections.OrderedDict()

    def add(self, cursor: Cursor, listing: Listing) -> None:
        self.listings[cursor] = listing
        self._size_bytes += listing.size_bytes + _ENTRY_OVERHEAD_BYTES
        self._next_expiry_ms = min(self._next_expiry_ms, listing.due_ms)

    def take_excess(self, now_ms: int) -> Cursor:
        """Remove the first entries while they are due or too many. Return the last, or None."""
        last = None
        while self.listings:
            cursor, listing = next(iter(self.listings.items()))
            if self._size_bytes <= self._bytes_max and listing.due_ms > now_ms:
                break
            last = self._remove(cursor)
        return last

    def take_expired(self, now_ms: int) -> list[Cursor]:
        """Remove the entries that are due, although earlier ones are not, and return them."""
        if now_ms < self._next_expiry_ms + _EXPIRY_INTERVAL_MS:
            return []
        due = [cursor for cursor, one in self.listings.items() if one.due_ms <= now_ms]
        due = [*map(self._remove, due)]
        self._next_expiry_ms = min((one.due_ms for one in self.listings.values()), default=NEVER_MS)
        return due

    def take_forgotten(self, until_ms_of: Callable[[str], int]) -> tuple[list[Cursor], bool]:
        """Remove and return the entries that are forgotten, and say whether any is only in part.

        Such an entry has responses of one namespace from before a forget and after it.
        """
        until_ms_of, forgotten, is_any_in_part = functools.cache(until_ms_of), [], False
        for cursor, listing in self.listings.items():
            until_ms = max(map(until_ms_of, listing.namespaces), default=-1)
            if listing.newest_ms <= until_ms:
                forgotten.append(cursor)
            elif listing.oldest_ms <= until_ms:
                is_any_in_part = True
        return [*map(self._remove, forgotten)], is_any_in_part

    def _remove(self, cursor: Cursor) -> Cursor:
        self._size_bytes -= self.listings.pop(cursor).size_bytes + _ENTRY_OVERHEAD_BYTES
        return cursor

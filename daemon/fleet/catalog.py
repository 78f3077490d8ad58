"""List the entries of a topic that this host has read, and say which of them to delete.

The list has no tokens. With it, any host can delete a forgotten or expired response without
reading the log again, so deletion does not depend on the host that was told to forget.
"""

import collections
import functools
from collections.abc import Callable
from typing import Final, NamedTuple

from ngramd.daemon.corpus.store.layout import NEVER_MS
from ngramd.daemon.fleet.log import Cursor

_ENTRY_OVERHEAD_BYTES: Final = 128  # This keeps tiny entries from making the list large.
_EXPIRY_INTERVAL_MS: Final = 500


class Listing(NamedTuple):
    size_bytes: int
    due_ms: int  # When the entry is to be deleted.
    # The rest describe the entry's responses.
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
        """Remove the oldest entries while they are due or over the size limit. Return the last."""
        last = None
        while self.listings:
            cursor, listing = next(iter(self.listings.items()))
            if self._size_bytes <= self._bytes_max and listing.due_ms > now_ms:
                break
            last = self._remove(cursor)
        return last

    def take_expired(self, now_ms: int) -> list[Cursor]:
        """Remove and return the entries that are due, even those behind one that is not."""
        if now_ms < self._next_expiry_ms + _EXPIRY_INTERVAL_MS:
            return []
        due = [cursor for cursor, one in self.listings.items() if one.due_ms <= now_ms]
        due = [*map(self._remove, due)]
        self._next_expiry_ms = min((one.due_ms for one in self.listings.values()), default=NEVER_MS)
        return due

    def take_forgotten(self, until_ms_of: Callable[[str], int]) -> tuple[list[Cursor], bool]:
        """Remove and return the forgotten entries, and say whether another is partly forgotten.

        Such an entry has responses of one namespace from before a forget and after it.
        """
        until_ms_of, forgotten, has_partial = functools.cache(until_ms_of), [], False
        for cursor, listing in self.listings.items():
            until_ms = max(map(until_ms_of, listing.namespaces), default=-1)
            if listing.newest_ms <= until_ms:
                forgotten.append(cursor)
            elif listing.oldest_ms <= until_ms:
                has_partial = True
        return [*map(self._remove, forgotten)], has_partial

    def _remove(self, cursor: Cursor) -> Cursor:
        self._size_bytes -= self.listings.pop(cursor).size_bytes + _ENTRY_OVERHEAD_BYTES
        return cursor

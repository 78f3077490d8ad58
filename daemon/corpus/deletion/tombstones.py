"""Keep responses that were open when their namespace was forgotten from bringing it back."""

import ctypes
from typing import Final

import numpy as np

from ngramd.daemon.corpus.store.blocks import header_of
from ngramd.daemon.corpus.store.layout import TOMBSTONES_MAX, CorpusView, Tombstone
from ngramd.shm.namespaces import NAME_SIZE_WORD, NESTING, STEM_SIZE_WORD, Namespace
from ngramd.shm.native.atomics import load_acquire, store_release
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import address_of, copy_bytes, read_at, word_address

_NESTING_BYTE: Final = ord(NESTING)
_TOMBSTONE_BYTES: Final = ctypes.sizeof(Tombstone)


@kernel
def add_tombstone(corpus: CorpusView, tombstone: Tombstone) -> None:
    """One process at a time may."""
    header = header_of(corpus)
    place = header.tombstones[header.tombstone_count % TOMBSTONES_MAX]
    store_release(header, "lost_tombstone_ms", max(header.lost_tombstone_ms, place.until_ms))
    copy_bytes(address_of(place), address_of(tombstone), _TOMBSTONE_BYTES)
    store_release(header, "tombstone_time_ms", max(header.tombstone_time_ms, tombstone.until_ms))
    store_release(header, "tombstone_count", header.tombstone_count + 1)


@kernel
def count_tombstones(corpus: CorpusView) -> int:
    # Acquire, paired with the release in `add_tombstone`: the bars that it counts are whole.
    return int(load_acquire(header_of(corpus), "tombstone_count"))


@kernel
def was_forgotten(
    corpus: CorpusView, namespace: Namespace, began_ms: int, tombstones_seen: int
) -> bool:
    """By a bar from `tombstones_seen` on. One that was written over is taken to cover every name."""
    header, count = header_of(corpus), count_tombstones(corpus)
    if count == tombstones_seen or began_ms > header.tombstone_time_ms:
        return False
    for number in range(max(tombstones_seen, count - TOMBSTONES_MAX), count):
        tombstone = header.tombstones[number % TOMBSTONES_MAX]
        if began_ms <= tombstone.until_ms and _covers(tombstone, namespace):
            return True
    has_lost_some = count_tombstones(corpus) - tombstones_seen >= TOMBSTONES_MAX
    return bool(has_lost_some and began_ms <= load_acquire(header, "lost_tombstone_ms"))


@kernel
def _covers(tombstone: Tombstone, namespace: Namespace) -> bool:
    size, own_size = tombstone.namespace.words[NAME_SIZE_WORD], namespace.words[NAME_SIZE_WORD]
    if size > own_size:
        return False
    for place in range(size):
        if _byte(tombstone.namespace, place) != _byte(namespace, place):
            return False
    if size in (own_size, namespace.words[STEM_SIZE_WORD]):
        return True
    return tombstone.is_recursive and _byte(namespace, size) == _NESTING_BYTE


@kernel
def _byte(namespace: Namespace, place: int) -> int:
    return int(read_at(np.int8, word_address(namespace.words, NAME_SIZE_WORD + 1) + place))

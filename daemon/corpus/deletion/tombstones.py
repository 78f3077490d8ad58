"""Record each forget in a ring of tombstones, so that open responses are not stored after it."""

from typing import Final

import numpy as np

from ngramd.daemon.corpus.store.blocks import control_of
from ngramd.daemon.corpus.store.layout import TOMBSTONES_MAX, CorpusView, Tombstone
from ngramd.shm.namespaces import NAME_SIZE_WORD, NESTING, STEM_SIZE_WORD, Namespace
from ngramd.shm.native.atomics import load_acquire, store_release
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import copy_struct, read_at, word_address

_NESTING_BYTE: Final = ord(NESTING)


@kernel
def add_tombstone(corpus: CorpusView, tombstone: Tombstone) -> None:
    """Publish a tombstone, overwriting the oldest. Only one process at a time may call this."""
    control = control_of(corpus)
    slot = control.tombstones[control.tombstone_count % TOMBSTONES_MAX]
    store_release(control, "lost_tombstone_ms", max(control.lost_tombstone_ms, slot.until_ms))
    copy_struct(slot, tombstone)
    store_release(control, "tombstone_time_ms", max(control.tombstone_time_ms, tombstone.until_ms))
    store_release(control, "tombstone_count", control.tombstone_count + 1)


@kernel
def count_tombstones(corpus: CorpusView) -> int:
    # Acquire, paired with the release in `add_tombstone`: every tombstone counted is complete.
    return int(load_acquire(control_of(corpus), "tombstone_count"))


@kernel
def was_forgotten(
    corpus: CorpusView, namespace: Namespace, began_ms: int, tombstones_seen: int
) -> bool:
    """Return whether the namespace was forgotten after a response began.

    The first `tombstones_seen` are not checked again. If the ring has wrapped since, assume that
    the tombstones that were overwritten cover every namespace.
    """
    control, count = control_of(corpus), count_tombstones(corpus)
    if count == tombstones_seen or began_ms > control.tombstone_time_ms:
        return False
    for number in range(max(tombstones_seen, count - TOMBSTONES_MAX), count):
        tombstone = control.tombstones[number % TOMBSTONES_MAX]
        if began_ms <= tombstone.until_ms and _covers(tombstone, namespace):
            return True
    has_lost_some = count_tombstones(corpus) - tombstones_seen >= TOMBSTONES_MAX
    return bool(has_lost_some and began_ms <= load_acquire(control, "lost_tombstone_ms"))


@kernel
def _covers(tombstone: Tombstone, namespace: Namespace) -> bool:
    size, own_size = tombstone.namespace.words[NAME_SIZE_WORD], namespace.words[NAME_SIZE_WORD]
    if size > own_size:
        return False
    for index in range(size):
        if _byte(tombstone.namespace, index) != _byte(namespace, index):
            return False
    if size in (own_size, namespace.words[STEM_SIZE_WORD]):
        return True
    return tombstone.is_recursive and _byte(namespace, size) == _NESTING_BYTE


@kernel
def _byte(namespace: Namespace, index: int) -> int:
    return int(read_at(np.int8, word_address(namespace.words, NAME_SIZE_WORD + 1) + index))

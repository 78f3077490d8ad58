"""Keep responses that were open when their namespace was forgotten from bringing it back."""

import ctypes
from typing import Final

import numpy as np

from ngramd.daemon.corpus.store.blocks import header_of
from ngramd.daemon.corpus.store.layout import BARS_MAX, Bar, CorpusView
from ngramd.shm.namespaces import NAME_SIZE_WORD, NESTING, STEM_SIZE_WORD, Namespace
from ngramd.shm.native.atomics import load_acquire, store_release
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import address_of, copy_bytes, read_at, word_address

_NESTING_BYTE: Final = ord(NESTING)
_BAR_BYTES: Final = ctypes.sizeof(Bar)


@kernel
def raise_bar(corpus: CorpusView, bar: Bar) -> None:
    """One process at a time may."""
    header = header_of(corpus)
    place = header.bars[header.bar_count % BARS_MAX]
    store_release(header, "lost_bar_ms", max(header.lost_bar_ms, place.until_ms))
    copy_bytes(address_of(place), address_of(bar), _BAR_BYTES)
    store_release(header, "barred_until_ms", max(header.barred_until_ms, bar.until_ms))
    store_release(header, "bar_count", header.bar_count + 1)


@kernel
def count_bars(corpus: CorpusView) -> int:
    # Acquire, paired with the release in `raise_bar`: the bars that it counts are whole.
    return int(load_acquire(header_of(corpus), "bar_count"))


@kernel
def is_barred(corpus: CorpusView, namespace: Namespace, began_ms: int, bars_passed: int) -> bool:
    """By a bar from `bars_passed` on. One that was written over is taken to cover every name."""
    header, count = header_of(corpus), count_bars(corpus)
    if count == bars_passed or began_ms > header.barred_until_ms:
        return False
    for number in range(max(bars_passed, count - BARS_MAX), count):
        bar = header.bars[number % BARS_MAX]
        if began_ms <= bar.until_ms and _covers(bar, namespace):
            return True
    has_lost_some = count_bars(corpus) - bars_passed >= BARS_MAX
    return bool(has_lost_some and began_ms <= load_acquire(header, "lost_bar_ms"))


@kernel
def _covers(bar: Bar, namespace: Namespace) -> bool:
    size, own_size = bar.namespace.words[NAME_SIZE_WORD], namespace.words[NAME_SIZE_WORD]
    if size > own_size:
        return False
    for place in range(size):
        if _byte(bar.namespace, place) != _byte(namespace, place):
            return False
    if size in (own_size, namespace.words[STEM_SIZE_WORD]):
        return True
    return bar.is_recursive and _byte(namespace, size) == _NESTING_BYTE


@kernel
def _byte(namespace: Namespace, place: int) -> int:
    return int(read_at(np.int8, word_address(namespace.words, NAME_SIZE_WORD + 1) + place))

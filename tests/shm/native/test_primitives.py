"""Our own arithmetic, copying and mappings behave like the standard ones."""

import ctypes
import math
import mmap
import os

import numpy as np
import pytest
from numba import njit

from ngramd.shm.native.arithmetic import exponential, float32
from ngramd.shm.native.huge_pages import HUGE_PAGE_BYTES, AlignedMapping
from ngramd.shm.native.memory import copy_words


def test_the_exponential_is_close_and_stays_finite():
    ours = njit(lambda power: exponential(float32(power)))
    for power in np.linspace(-30, 30, 5001):
        assert ours(power) == pytest.approx(math.exp(power), rel=3e-4, abs=0)
    assert (ours(-1e9), ours(math.inf)) == (ours(-30), ours(30))


def test_each_count_of_words_is_copied_and_no_more():
    copy = njit(lambda *arguments: copy_words(*arguments))
    source = np.arange(100, 200, dtype=np.int32)
    for count in range(-1, 70):
        target, expected = np.zeros((2, 100), np.int32)
        copy(source, 3, target, 5, count)
        expected[5 : 5 + count] = source[3 : 3 + count]
        assert target.tolist() == expected.tolist()


def test_a_mapping_stays_shared_and_whole_as_its_pages_are_gathered():
    mapping = AlignedMapping(3 * HUGE_PAGE_BYTES + 4096)
    words = np.frombuffer(mapping.memory, np.int32)
    assert ctypes.addressof(ctypes.c_char.from_buffer(mapping.memory)) % HUGE_PAGE_BYTES == 0
    words[::2] = 7
    go, told = os.pipe()
    if (child := os.fork()) == 0:
        os.read(go, 1)
        words[1::2] = 9
        os._exit(0)
    assert [mapping.gather_page() for _ in range(4)] == [True, True, True, False]
    os.write(told, b"!")
    os.waitpid(child, 0)
    assert (words.reshape(-1, 2) == [7, 9]).all()


def test_an_aligned_mapping_can_be_read_from_just_before_its_start():
    for pages in range(4):  # Linux itself aligns most mappings of these sizes to a huge page.
        mapping = AlignedMapping((1 + pages) * HUGE_PAGE_BYTES)
        assert ctypes.addressof(ctypes.c_char.from_buffer(mapping.memory)) % HUGE_PAGE_BYTES == 0
        assert mapping._offset >= mmap.PAGESIZE

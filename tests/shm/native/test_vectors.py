"""Vector operations against numpy's."""

import numpy as np

from ngramd.shm.native import vectors
from ngramd.shm.native.compiler import compile_entry

LENGTH = 8


def operate(first, second, number, out):
    left, right = vectors.load_vector(first, LENGTH), vectors.load_vector(second, LENGTH)
    results = (
        left + right - number,
        (left & right | vectors.count_up(LENGTH)) ^ number,
        left >> 3,
        left << 2,
        vectors.ranks_of(left),
        vectors.select(left > right, left, number),
        vectors.select(vectors.is_within(left, 50) | (left == right), 1, 0),
        vectors.float_bits(left),
        vectors.load_low_halves(first, LENGTH),
        vectors.splat(vectors.sum_of(left >> 8), LENGTH),
        vectors.splat(vectors.highest_of(left), LENGTH) - vectors.lowest_of(left),
    )
    for index in range(len(results)):
        vectors.store_vector(out + index * 4 * LENGTH, results[index])
    return vectors.as_bits(left > number)


def test_each_operation_is_numpys():
    rng = np.random.default_rng(0)
    for bound in [3, 100, 2**31] * 30:
        both = rng.integers(-bound, bound, 2 * LENGTH).astype(np.int32)
        (left, right), number = both.reshape(2, -1), both[3]
        out = np.zeros((11, LENGTH), np.int32)
        addresses = left.ctypes.data, right.ctypes.data
        bits = compile_entry(operate)(*addresses, int(number), out.ctypes.data)
        expected = [
            left + right - number,
            (left & right | np.arange(LENGTH)) ^ number,
            left >> 3,
            left << 2,
            (left[:, None] > left).sum(axis=1),
            np.where(left > right, left, number),
            (left >= 0) & (left < 50) | (left == right),
            left.astype(np.float32).view(np.int32),
            both[::2],
            np.full(LENGTH, (left >> 8).sum()),
            np.full(LENGTH, left.max()) - left.min(),
        ]
        assert out.tolist() == np.array(expected).tolist()
        assert bits == ((left > number) << np.arange(LENGTH)).sum()

"""Hash an n-gram: its last few tokens (its root) by a rolling hash, then the rest backwards."""

import numpy as np

from ngramd.shm.native.arithmetic import MULTIPLIER, add_multiply
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import Int32Array


@kernel
def hash_root(tokens: Int32Array, end: int, root_len: int) -> int:
    root_hash = 0
    for position in range(end - root_len, end):
        root_hash = _mix(root_hash, tokens, position)
    return root_hash


@kernel
def oldest_weight(root_len: int) -> int:
    """For `roll_root`: what a root's first token has been multiplied by."""
    weight = 1
    for _ in range(root_len):
        weight = add_multiply(weight, 0, MULTIPLIER)
    return weight


@kernel
def roll_root(root_hash: int, tokens: Int32Array, end: int, root_len: int, weight: int) -> int:
    """From the hash of the root at `end` to that of the root at `end + 1`."""
    minus_oldest = add_multiply(-_token_at(tokens, end - root_len), -1, weight)
    return _mix(add_multiply(root_hash, minus_oldest, 1), tokens, end)


@kernel
def extend_hash(gram_hash: int, tokens: Int32Array, end: int, old_len: int, new_len: int) -> int:
    for distance in range(old_len, new_len):
        gram_hash = _mix(gram_hash, tokens, end - 1 - distance)
    return gram_hash


@kernel
def _mix(gram_hash: int, tokens: Int32Array, position: int) -> int:
    return add_multiply(gram_hash, _token_at(tokens, position) + 1, MULTIPLIER)


@kernel
def _token_at(tokens: Int32Array, position: int) -> int:
    return int(np.int64(tokens[np.uint64(position)]))  # Unsigned: no test for a negative index.

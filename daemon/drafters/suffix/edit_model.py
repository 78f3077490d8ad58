"""Model the edits that turn a passage of the prompt into a response's copy of it.

An edit deletes one or more of the prompt's tokens, and inserts any number in their place. A
logistic regression on the tokens around a position says whether it is deleted. Rules keyed by the
deleted tokens then vote on each inserted token. Both learn online, from one request alone.
"""

from typing import Annotated, Final

import numpy as np

from ngramd.shm.native.arithmetic import (
    MULTIPLIER,
    add_multiply,
    exponential,
    float32,
    lowest_bit,
    scale_hash,
)
from ngramd.shm.native.compiler import inlined_kernel, kernel
from ngramd.shm.native.memory import Int32Array, address_of
from ngramd.shm.native.structs import Int32, Struct, struct
from ngramd.shm.native.vectors import as_bits, load_vector

NO_TOKEN: Final = -1
END: Final = -2  # This follows an edit's last inserted token.

_WAYS: Final = 4
_BUCKETS: Final = 256
# The learning rate of each of `_features`. They are high, as one example must teach a rule.
_RATES: Final = np.array([2, 1.6, 2.2, 1, 2, 5, 0.5, 0.8], np.float32)
_FIRST_DELETION_LOGIT: Final = float32(-4.5)  # The bias after a kept token. Within an edit it is 0.
_ERROR_MIN: Final = 0.06  # A smaller error is not learned from, so most tokens take no entry.
# The votes of each of `_rules`, for each unit of its weight.
_VOTES: Final = np.array([16, 1.6, 1, 0.3, 0.3], np.float32)
_END_VOTES: Final = float32(0.1)  # An edit ends if no rule applies.
_OTHER_VOTES: Final = float32(0.45)  # These stand for the tokens that no rule gives.
_RULE_WEIGHT_MAX: Final = float32(2)
_FEATURES: Final = len(_RATES)
_RULES: Final = len(_VOTES)
_AFTER_TOKEN_RULE: Final = 2 * _FEATURES  # Keys begin with their kind, and features have the lower.


@struct
class Edit(Struct):
    """This describes an edit, up to the tokens that it has inserted so far."""

    start: int  # It deletes the prompt's tokens from here to before `end`.
    end: int
    inserted_len: int
    inserted_hash: int
    last_inserted: int


@struct
class _Bucket(Struct):
    tags: Annotated[list[Int32], _WAYS]  # 0 marks an empty entry.
    weights: Annotated[list[float], _WAYS]
    tokens: Annotated[list[Int32], _WAYS]  # Only rules have one.


@struct
class EditModel(Struct):
    """This is a lossy hash table of the regression's weights and the rules. It starts as zeros."""

    buckets: Annotated[list[_Bucket], _BUCKETS]


@kernel
def prompt_token(prompt: Int32Array, position: int) -> int:
    """Return the token at a position, or NO_TOKEN if none there may be drafted."""
    return max(prompt[np.uint64(position)], NO_TOKEN) if 0 <= position < len(prompt) else NO_TOKEN


@kernel
def start_edit(edit: Edit, start: int, end: int) -> None:
    edit.start, edit.end = start, end
    edit.inserted_len = edit.inserted_hash = 0
    edit.last_inserted = NO_TOKEN


@kernel
def insert(edit: Edit, token: int) -> None:
    edit.inserted_len += 1
    edit.inserted_hash = _mix(edit.inserted_hash, token)
    edit.last_inserted = token


@kernel
def sigmoid(logit: float) -> float:
    return float32(1) / (float32(1) + exponential(-logit))


@kernel
def deletion_logit(model: EditModel, prompt: Int32Array, position: int, is_in_edit: bool) -> float:
    """Return the log odds that a token is deleted, given whether the one before it was."""
    logit = float32(0) if is_in_edit else _FIRST_DELETION_LOGIT
    for key in _features(prompt, position, is_in_edit):
        logit += _read(model, key)[1]
    return logit


@kernel
def learn_deletion(
    model: EditModel, prompt: Int32Array, position: int, is_in_edit: bool, is_deleted: bool
) -> None:
    """Take one step of gradient descent towards whether the token was deleted."""
    error = float32(is_deleted) - sigmoid(deletion_logit(model, prompt, position, is_in_edit))
    if abs(error) >= _ERROR_MIN:
        for number, key in enumerate(_features(prompt, position, is_in_edit)):
            bucket = _bucket_of(model, key)
            way = _claim(bucket, key)
            bucket.weights[way] += error * _RATES[number]


@kernel
def predict_insertion(model: EditModel, prompt: Int32Array, edit: Edit) -> tuple[int, float]:
    """Return the edit's likeliest next token, or END, and its probability."""
    keys = _rules(prompt, edit)
    best, best_votes, total = END, _END_VOTES, _END_VOTES + _OTHER_VOTES
    for first in range(_RULES):
        token, weight = _read(model, keys[first])
        votes = abs(weight) * _VOTES[first]
        total += votes
        for later in range(first + 1, _RULES if weight else 0):
            other, weight = _read(model, keys[later])
            votes += abs(weight) * _VOTES[later] * float32(other == token)
        votes += _END_VOTES * float32(token == END)
        if votes > best_votes:
            best, best_votes = token, votes
    return best, best_votes / total


@kernel
def learn_insertion(model: EditModel, prompt: Int32Array, edit: Edit, token: int) -> None:
    """Learn that the edit went on with this token, or END. A confirmed rule survives one miss."""
    for key in _rules(prompt, edit):
        bucket = _bucket_of(model, key)
        way = _claim(bucket, key)
        weight = bucket.weights[way]
        if weight == 0 or bucket.tokens[way] == token:
            bucket.tokens[way], bucket.weights[way] = token, min(weight + 1, _RULE_WEIGHT_MAX)
        elif weight > 1:
            bucket.weights[way] = weight / 2
        else:
            bucket.tokens[way], bucket.weights[way] = token, 0.5


@kernel
def was_inserted(model: EditModel, token: int) -> bool:
    """Return whether an edit has inserted the token before."""
    return _read(model, _mix(_AFTER_TOKEN_RULE, token))[1] != 0


@inlined_kernel
def _features(prompt: Int32Array, position: int, is_in_edit: bool) -> tuple[int, ...]:
    """Return the keys of a position's weights. Those without its own token cover line numbers."""
    before, token = prompt_token(prompt, position - 1), prompt_token(prompt, position)
    after, kind = prompt_token(prompt, position + 1), _FEATURES * is_in_edit
    return (
        _mix(0, token),
        _mix(kind + 1, token),
        _mix(kind + 2, before),
        _mix(kind + 3, after),
        _mix(_mix(4, token), after),
        _mix(_mix(kind + 5, before), token),
        _mix(kind + 6, prompt_token(prompt, position + 2)),
        _mix(kind + 7, prompt_token(prompt, position - 2)),
    )


@inlined_kernel
def _rules(prompt: Int32Array, edit: Edit) -> tuple[int, ...]:
    """Return the keys of an edit's rules. None has its inner tokens, such as a line's number."""
    first, last = prompt_token(prompt, edit.start), prompt_token(prompt, edit.end - 1)
    length, kind = edit.end - edit.start, _AFTER_TOKEN_RULE
    return (
        _mix(_mix(_mix(_mix(kind + 1, first), last), length), edit.inserted_hash),
        _mix(_mix(kind + 2, last), edit.last_inserted),
        _mix(_mix(_mix(kind + 3, first), min(length, 2)), edit.inserted_hash),
        _mix(_mix(kind + 4, last), edit.inserted_len),
        _mix(kind, edit.last_inserted),
    )


@kernel
def _mix(key: int, value: int) -> int:
    return add_multiply(add_multiply(key, 1, MULTIPLIER) >> 16, value, MULTIPLIER)


@kernel
def _tag_of(key: int) -> int:
    return key >> 24 & 0x7FFFFFFF | 1


@inlined_kernel
def _bucket_of(model: EditModel, key: int) -> _Bucket:
    return model.buckets[np.uint64(scale_hash(key, _BUCKETS))]


@inlined_kernel
def _ways_of(bucket: _Bucket, key: int) -> int:
    """Return a mask of the key's entry, or 0 if it has none."""
    return int(as_bits(load_vector(address_of(bucket.tags), _WAYS) == _tag_of(key)))


@inlined_kernel
def _read(model: EditModel, key: int) -> tuple[int, float]:
    """Return the key's token and weight. The weight is 0 if it has no entry."""
    bucket = _bucket_of(model, key)
    ways = _ways_of(bucket, key)
    way = lowest_bit(ways | 1 << _WAYS - 1)  # A branch on `ways` would often be mispredicted.
    return int(bucket.tokens[way]), bucket.weights[way] * float32(ways != 0)


@kernel
def _claim(bucket: _Bucket, key: int) -> int:
    """Return the key's way. A new entry has no weight, and replaces the bucket's weakest."""
    ways = _ways_of(bucket, key)
    if ways:
        return lowest_bit(ways)
    weakest = 0
    for way in range(1, _WAYS):
        weakest = way if abs(bucket.weights[way]) < abs(bucket.weights[weakest]) else weakest
    bucket.tags[weakest], bucket.weights[weakest], bucket.tokens[weakest] = _tag_of(key), 0, END
    return weakest

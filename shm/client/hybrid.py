"""Do the host's part of the merge with a draft head. `integration/core/merging.py` does the rest.

Our drafts are ready before the head's, so the host cannot choose between them. It sends the device
a threshold for each position, and sees the head's tokens a step later, when it learns from them.
"""

import numpy as np

from ngramd.shm.client import drafts
from ngramd.shm.client.state import SLOT_MASK, Owner, Request, Row, Step
from ngramd.shm.client.trust import find_threshold, head_gain, learn_difference, learn_head_token
from ngramd.shm.limits import PADDING
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import Words, words
from ngramd.shm.wire.records import CONFIDENCE_SCALE


@kernel
def write_thresholds(owner: Owner, step: Step, index: int, message: Words, first: int) -> None:
    """Write a row's thresholds as float32, for the positions that both sides have drafted."""
    row, packed = step.rows[index], words(step.packed_drafts.span)
    length, verified = packed[drafts.length_index(index)], step.k
    if owner.governor.is_on:
        outlook = owner.requests[row.handle & SLOT_MASK].outlook
        verified = outlook.settled_len if owner.governor.abilities.runs_ahead else row.length
    gain = 1.0
    for position in range(min(length, max(verified, step.head_len)) - 1, -1, -1):
        confidence = _confidence(step, index, position)
        if position < step.head_len:
            ratio = gain / head_gain(owner.trust, position, step.head_len)
            threshold = find_threshold(owner.trust, confidence, ratio)
            message[first + position] = int(np.float32(threshold).view(np.int32))
        gain = 1 + confidence * gain


@kernel
def note_differences(owner: Owner, step: Step, heads: Words, head_len_max: int) -> None:
    """Compare the last step's drafts with the head's. `AsyncStep.head_drafts` has the layout."""
    packed = words(step.packed_drafts.span)
    for index in range(step.batch):
        row = step.rows[index]
        request = owner.requests[row.handle & SLOT_MASK]
        if request.handle != row.handle:
            continue
        ours, theirs = (
            drafts.token_index(step.batch, step.k, index),
            2 * head_len_max * row.async_row,
        )
        difference, position = request.difference, 0
        while position < step.head_len and packed[ours + position] == heads[theirs + position]:
            position += 1
        difference.is_known, difference.position = True, position
        if position < step.head_len:
            difference.our_token = packed[ours + position]
            difference.our_confidence = _confidence(step, index, position)
            difference.head_token = heads[theirs + position]
            bits = np.int32(heads[theirs + head_len_max + position])
            difference.head_confidence = float(bits.view(np.float32))


@kernel
def settle_row(owner: Owner, step: Step, row: Row, request: Request) -> None:
    """Split the accepted tokens of a merged draft between the two sides, and learn from them."""
    head_len, difference = owner.last_head_len, request.difference
    position = difference.position if difference.is_known else head_len
    difference.is_known = False
    row.accepted = min(row.token_count - 1, row.verified)
    row.head_accepted = min(row.accepted, head_len)
    forgone = 0.0  # What the head would have gained if we had not overruled it.
    if position < min(head_len, row.verified, row.token_count):
        token = words(step.new_tokens.span)[row.first_token + position]
        is_heads, is_ours = token == difference.head_token, token == difference.our_token
        if difference.our_token != PADDING and (is_heads or is_ours):
            learn_difference(owner.trust, difference, is_ours)
        if not is_heads:
            row.head_accepted = position
        elif row.accepted == position:
            forgone = head_gain(owner.trust, position, head_len)
    for tested in range(0 if forgone else min(row.head_accepted + 1, head_len, row.verified)):
        learn_head_token(owner.trust, tested, tested < row.head_accepted)
    row.head_alone = row.head_accepted + forgone
    owner.governor.head_gained += row.head_alone
    owner.governor.merge_gained += min(row.accepted, head_len) - row.head_alone


@kernel
def _confidence(step: Step, index: int, position: int) -> float:
    first = drafts.confidence_index(step.batch, step.k, index)
    return float(words(step.packed_drafts.span)[first + position] / CONFIDENCE_SCALE)

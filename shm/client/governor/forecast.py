"""Predict how good a request's next draft will be, for a scheduler that runs a step ahead.

Acceptance comes in runs. If the present draft is likely to be right even past the positions that
will be verified, the next one goes on with the same copy. Requests are put in bins by that and by
their recent drafts. Each bin learns the mean cumulative probabilities of the drafts that follow.
Those are the drafter's own estimates, so a bin learns even while the engine verifies nothing.
"""

import math
from typing import Annotated, Final

from ngramd.shm.limits import DRAFT_LEN_MAX
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.structs import Int32, Struct, struct

_LEVELS: Final = 8  # Of the present draft's outlook.
_GRADES: Final = 4  # Of the request's recent drafts.
FIRST_DRAFTS: Final = 0  # This bin is for requests that have had no draft yet.
BINS: Final = 1 + _LEVELS * _GRADES
UNKNOWN: Final = -1  # The request's last step asked for no draft.

_HORIZON: Final = 4  # A draft is judged by this many positions.
_RECENT_DRAFTS: Final = 8
_PRIOR_DRAFTS: Final = 3  # A bin's first guess weighs as much as this many drafts.
_REMEMBERED_DRAFTS: Final = 256  # It grows with the batch, so that a bin spans several steps.


@struct
class Outlook(Struct):
    """Each request has one."""

    bin: Int32
    planned_len: Int32  # How many positions of its present draft will probably be verified.
    settled_len: Int32  # The same, kept once `planned_len` has moved on to the next draft.
    quality: float  # The mean cumulative probability at the start of its recent drafts.


@struct
class Bin(Struct):
    drafts: int  # How many it has learned from, with `_PRIOR_DRAFTS`, or 0 before its first use.
    rows: int  # How many requests of the present step are in it.
    length: int  # This and the next are the lengths that those requests are given.
    mixed_length: int
    cumulative: Annotated[list[float], DRAFT_LEN_MAX]


@struct
class Forecasts(Struct):
    bins: Annotated[list[Bin], BINS]


@kernel
def bin_at(forecasts: Forecasts, number: int) -> Bin:
    """Return a bin, which at first expects the copy to go on or else a poor draft."""
    found = forecasts.bins[number]
    if found.drafts == 0:
        found.drafts = _PRIOR_DRAFTS
        going_on = (max(number - 1, 0) // _GRADES / _LEVELS) ** 2
        for position in range(DRAFT_LEN_MAX):
            poor = (1 - going_on) * 0.3 * 0.6**position
            found.cumulative[position] = going_on * 0.95**position + poor
    return found


@kernel
def learn_draft(taught: Bin, cumulative: list[float], k: int, batch: int) -> None:
    """Move a bin towards a draft, whose `k` cumulative probabilities start at index 1."""
    taught.drafts = min(taught.drafts + 1, _REMEMBERED_DRAFTS + 2 * batch)
    rate = 1 / taught.drafts
    for position in range(k):
        taught.cumulative[position] += rate * (
            cumulative[position + 1] - taught.cumulative[position]
        )


@kernel
def move_to_bin(outlook: Outlook, cumulative: list[float], k: int) -> None:
    """Choose a request's bin from its present draft, which is given as for `learn_draft`."""
    start = going_on = 0.0
    for offset in range(1, _HORIZON + 1):
        start += cumulative[min(offset, k)] / _HORIZON
        # The model gives a token of its own after the verified ones.
        going_on += cumulative[min(outlook.planned_len + 1 + offset, k)] / _HORIZON
    drafts = 2 if outlook.bin == FIRST_DRAFTS else _RECENT_DRAFTS
    outlook.quality += (start - outlook.quality) / drafts
    level = min(int(math.sqrt(going_on) * _LEVELS), _LEVELS - 1)
    grade = min(int(math.sqrt(max(outlook.quality, 0.0)) * _GRADES), _GRADES - 1)
    outlook.bin = 1 + level * _GRADES + grade

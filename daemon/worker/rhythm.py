"""Predict a client's next step, so that its worker can be awake for it.

An engine's forward passes take nearly the same time one after another. A worker that slept through
a step's start sees it late, which makes that pass look longer. So the window is as wide as most of
the recent passes need, and opens before the shortest of those.
"""

from typing import Annotated, Final

from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.structs import Struct, struct

_PAUSES: Final = 8
_BURST_NS: Final = 300_000  # Calls closer than this belong to one forward pass.
# Spinning costs a sixteenth of a core if all passes take the same time, and a quarter at most.
_MARGINS_PER_PAUSE: Final = 16
_MARGIN_NS_MAX: Final = 1_000_000
_MARGINS_PER_SPREAD: Final = 2
_TIMER_DELAY_NS: Final = 75_000  # A timed sleep ends about this much late.


@struct
class Rhythm(Struct):
    steps: int
    step_began_ns: int
    last_answer_ns: int
    pauses_ns: Annotated[list[int], _PAUSES]  # From a step's last answer to the next step.
    # The window opens and closes this long after an answer. Both are 0 if pauses are irregular.
    early_ns: int
    late_ns: int


@kernel
def note_answer(rhythm: Rhythm, asked_ns: int, answered_ns: int) -> None:
    pause_ns = asked_ns - rhythm.last_answer_ns
    rhythm.last_answer_ns = answered_ns
    if pause_ns >= _BURST_NS:
        rhythm.step_began_ns = asked_ns
        rhythm.pauses_ns[rhythm.steps & (_PAUSES - 1)] = pause_ns
        rhythm.steps += 1
        _fit_window(rhythm)


@kernel
def wake_ns(rhythm: Rhythm) -> int:
    return rhythm.last_answer_ns + rhythm.early_ns


@kernel
def give_up_ns(rhythm: Rhythm) -> int:
    """Return when to stop waiting for the next step. If none is expected, that is in the past."""
    return rhythm.last_answer_ns + rhythm.late_ns


@kernel
def _fit_window(rhythm: Rhythm) -> None:
    """Fit the window around the largest cluster of similar pauses, if it has at least half."""
    rhythm.early_ns = rhythm.late_ns = 0
    count_min = _PAUSES // 2
    for first in range(min(rhythm.steps, _PAUSES)):
        shortest = longest = rhythm.pauses_ns[first]
        margin, count = min(shortest // _MARGINS_PER_PAUSE, _MARGIN_NS_MAX), 0
        for other in range(_PAUSES):
            pause = rhythm.pauses_ns[other]
            if shortest <= pause <= shortest + _MARGINS_PER_SPREAD * margin:
                longest, count = max(longest, pause), count + 1
        if count >= count_min:
            count_min = count + 1
            rhythm.early_ns = shortest - margin - _TIMER_DELAY_NS
            rhythm.late_ns = longest + margin

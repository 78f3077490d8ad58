"""Predict a client's next step, so that the worker is awake when it comes.

Waking a worker takes far longer than a small step does. But an engine's steps follow its forward
passes, which take nearly the same time one after another.
"""

from typing import Final

from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.structs import Struct, struct

_BURST_NS: Final = 300_000  # Calls closer than this belong to one forward pass.
# The worker spins from a margin before the predicted time to a margin after it. That costs a
# sixteenth of a core when the prediction is right, and at most an eighth when it is wrong.
_PERIODS_PER_MARGIN: Final = 16
_MARGIN_NS_MAX: Final = 1_000_000
_TIMER_DELAY_NS: Final = 75_000  # A timed sleep ends about this much late.


@struct
class Rhythm(Struct):
    last_step_ns: int
    last_period_ns: int
    period_before_ns: int
    # When to be awake. Both lie in the past if no step is expected.
    wake_ns: int
    give_up_ns: int


@kernel
def note_step(rhythm: Rhythm, now_ns: int) -> None:
    latest = now_ns - rhythm.last_step_ns
    if latest < _BURST_NS:
        return
    first, second = rhythm.period_before_ns, rhythm.last_period_ns
    shortest, longest = min(first, second, latest), max(first, second, latest)
    period = first + second + latest - shortest - longest  # A median, to pass over one odd step.
    margin = min(period // _PERIODS_PER_MARGIN, _MARGIN_NS_MAX)
    is_steady = min(period - shortest, longest - period) < margin
    rhythm.wake_ns = now_ns + period - margin - _TIMER_DELAY_NS if is_steady else 0
    rhythm.give_up_ns = now_ns + period + margin if is_steady else 0
    rhythm.last_step_ns = now_ns
    rhythm.period_before_ns = second
    rhythm.last_period_ns = latest

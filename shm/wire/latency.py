"""The histogram of step latencies: four buckets to each doubling, from 256 ns to about a minute."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Final

FIRST_POWER: Final = 8
BUCKETS_PER_DOUBLING: Final = 4
BUCKETS: Final = 28 * BUCKETS_PER_DOUBLING


def bucket_limit_ns(bucket: int) -> int:
    """The latencies in a bucket lie below this."""
    doublings, quarter = divmod(bucket, BUCKETS_PER_DOUBLING)
    return (
        (BUCKETS_PER_DOUBLING + quarter + 1) << (FIRST_POWER + doublings)
    ) // BUCKETS_PER_DOUBLING


def percentile_us(buckets: Sequence[int], percent: float) -> float | None:
    """The limit of the bucket that holds it, so up to a quarter too high. None with no steps."""
    running = list(itertools.accumulate(buckets))
    if running[-1] <= 0:
        return None
    return bucket_limit_ns(bisect.bisect_left(running, running[-1] * percent / 100)) / 1000

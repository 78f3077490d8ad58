"""The histogram of step latencies has four buckets per doubling, from 256 ns to about a minute."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Final

FIRST_POWER: Final = 8
BUCKETS_PER_DOUBLING: Final = 4
BUCKETS: Final = 28 * BUCKETS_PER_DOUBLING


def bucket_limit_ns(bucket: int) -> int:
    """Return the exclusive upper bound of a bucket's latencies."""
    doublings, quarter = divmod(bucket, BUCKETS_PER_DOUBLING)
    doubling_start_ns = 1 << (FIRST_POWER + doublings)
    return doubling_start_ns + doubling_start_ns * (quarter + 1) // BUCKETS_PER_DOUBLING


def percentile_us(buckets: Sequence[int], percent: float) -> float | None:
    """Return the limit of the percentile's bucket (up to 25% too high), or None with no steps."""
    cumulative = list(itertools.accumulate(buckets))
    if cumulative[-1] <= 0:
        return None
    return bucket_limit_ns(bisect.bisect_left(cumulative, cumulative[-1] * percent / 100)) / 1000

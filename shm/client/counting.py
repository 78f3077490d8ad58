"""Count a finished step into the segment, for `ngramd status` and the metrics."""

from ngramd.shm.client.state import PACKED_HEADER_WORDS, ClientState
from ngramd.shm.native.arithmetic import highest_bit
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import struct_at, words
from ngramd.shm.wire.latency import BUCKETS, BUCKETS_PER_DOUBLING, FIRST_POWER
from ngramd.shm.wire.layout import Seat


@kernel
def count_step(state: ClientState, latency_ns: int) -> None:
    block = struct_at(Seat, state.block)
    packed = words(state.packed_drafts.span)
    hits = drafted_tokens = 0
    for row in range(state.batch):
        length = packed[PACKED_HEADER_WORDS + row]
        hits += length > 0
        drafted_tokens += length
    traffic = block.traffic
    traffic.steps += 1
    traffic.accepted_tokens += state.accepted_tokens
    if state.k:
        traffic.hits += hits
        traffic.misses += state.batch - hits - state.rows_missed
        traffic.timeouts += state.rows_missed
        traffic.drafted_tokens += drafted_tokens
    block.latency_sum_ns += latency_ns
    block.latency_buckets[latency_bucket(latency_ns)] += 1


@kernel
def latency_bucket(latency_ns: int) -> int:
    """The inverse of `bucket_limit_ns`."""
    latency_ns = max(latency_ns, 1 << FIRST_POWER)
    power: int = highest_bit(latency_ns)
    quarter = (latency_ns * BUCKETS_PER_DOUBLING >> power) - BUCKETS_PER_DOUBLING
    return min((power - FIRST_POWER) * BUCKETS_PER_DOUBLING + quarter, BUCKETS - 1)

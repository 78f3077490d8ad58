"""Choose the draft positions to verify: those that give the most tokens for their time.

A position with cumulative probability p adds p tokens to its step. The time that it adds is priced
at what the engine would generate in that time anyway. The candidates are each width that the
engine offers, which keeps a full CUDA graph, and the likeliest positions down to each probability.
"""

from typing import Final

from ngramd.shm.client.governor import costs
from ngramd.shm.client.governor.state import BUCKETS, NOT_OFFERED, Choice, Governor, Offers
from ngramd.shm.client.governor.verifier import RAGGED
from ngramd.shm.native.compiler import kernel

_DRAIN_ROWS: Final = 2  # A batch that has lost so many, and gained none, is taken to be draining.
_THRESHOLD_MAX: Final = 0.95
_NEGLIGIBLE: Final = 0.002  # A position that is less likely is not worth a place among the offers.


@kernel
def set_prices(governor: Governor, batch: int) -> None:
    """Work out what the engine's time and an accepted token are worth at this batch size."""
    traffic, model = governor.traffic, governor.costs
    verified, drafting = batch * traffic.verified, max(traffic.drafting_share, 1e-3)
    missed = misses_graph(governor, batch, governor.head_len)
    plain_ns, tokens = _decode_ns(governor, batch, 0.0, 1.0 * missed), plain_tokens(governor, batch)
    drafting_ns = _decode_ns(governor, batch, verified / drafting, traffic.missed_share)
    time_ns = drafting * drafting_ns + (1 - drafting) * plain_ns + asking_ns(governor)[0]
    # The engine can always have the speed of plain decoding, even if recent steps were slower.
    plain_speed = (1 + traffic.head_accepted) / plain_ns
    governor.tokens_per_ns = batch * max((1 + traffic.accepted) / time_ns, plain_speed)
    token_share = costs.slope_at(model, tokens + verified) / (tokens + verified)
    is_draining = governor.rows_gone >= _DRAIN_ROWS
    governor.token_worth = _worth_in_a_drain(batch, tokens * token_share) if is_draining else 1.0
    threshold = batch * (1 + traffic.accepted) * token_share / governor.token_worth
    governor.threshold = min(threshold, _THRESHOLD_MAX)


@kernel
def plain_tokens(governor: Governor, batch: int) -> int:
    """Return how many tokens a step has without ours. The cost model takes that as its batch."""
    return batch * (1 + governor.head_len)


@kernel
def asking_ns(governor: Governor) -> tuple[float, float]:
    """Return the time that asking for drafts adds to a step, and the deviation of that estimate."""
    if not costs.has_samples(governor.costs):
        return 0.0, 0.0
    lost_ns, deviation_ns = costs.overlap_ns(governor.costs)
    loses_overlap = governor.abilities.loses_overlap
    return governor.wait_ns + lost_ns * loses_overlap, deviation_ns * loses_overlap


@kernel
def mixed_share(governor: Governor) -> float:
    return governor.traffic.mixed_share if governor.abilities.mixes_prefills else 0.0


@kernel
def clear_offers(offers: Offers, k: int, head_len: int) -> None:
    offers.can_pad, offers.head_len, offers.k = True, head_len, k
    for bucket in range(BUCKETS):
        offers.counts[bucket], offers.gains[bucket] = 0, 0.0
    for position in range(k):
        offers.gains_by_position[position] = 0


@kernel
def offer(offers: Offers, position: int, cumulative: float, rows: int) -> None:
    """Add a draft position that `rows` requests have, each with this cumulative probability."""
    if cumulative >= _NEGLIGIBLE and offers.head_len <= position < offers.k:
        offers.counts[_bucket_of(cumulative)] += rows
        offers.gains[_bucket_of(cumulative)] += rows * cumulative
        offers.gains_by_position[position] += rows * cumulative


@kernel
def _is_chosen(choice: Choice, position: int, cumulative: float) -> bool:
    if choice.width == RAGGED and position >= choice.head_len:
        return cumulative >= _NEGLIGIBLE and _bucket_of(cumulative) >= choice.bucket_min
    return position < max(choice.width, choice.head_len)


@kernel
def count_chosen(choice: Choice, cumulative: list[float], first: int, count: int) -> int:
    chosen = 0
    for position in range(min(count, choice.draft_len_max)):
        chosen += _is_chosen(choice, position, cumulative[first + position])
    return chosen


@kernel
def choose(governor: Governor, batch: int, k: int, share: float, choice: Choice) -> None:
    """Make the best choice among the offers, for a step that has a prefill with `share`."""
    abilities, offers, head_len = governor.abilities, governor.offers, governor.head_len
    plain_price = _price(governor, batch, 0, share, misses_graph(governor, batch, head_len))
    choice.head_len, choice.width, choice.bucket_min, choice.surplus = head_len, 0, BUCKETS, 0.0
    choice.draft_len_max, gain = k, 0.0
    for width in range(head_len + 1, k + 1 if offers.can_pad else 0):
        gain += governor.token_worth * offers.gains_by_position[width - 1]
        is_offered = abilities.graph_batches[width] != NOT_OFFERED
        if is_offered and batch * (width + 1) <= abilities.tokens_max:
            missed, added = misses_graph(governor, batch, width), batch * (width - head_len)
            surplus = gain + plain_price - _price(governor, batch, added, share, missed)
            if surplus > choice.surplus:
                choice.width, choice.surplus = width, surplus
    gain, verified, room = 0.0, 0, abilities.tokens_max - plain_tokens(governor, batch)
    for bucket in range(BUCKETS - 1, -1 if abilities.is_ragged else BUCKETS, -1):
        if offers.counts[bucket] == 0:
            continue
        # The likeliest bucket may pass the budget, or a batch of sure copies would get nothing.
        if verified and verified + offers.counts[bucket] > room:
            break
        gain += governor.token_worth * offers.gains[bucket]
        verified += offers.counts[bucket]
        surplus = gain + plain_price - _price(governor, batch, verified, share, True)
        if surplus > choice.surplus:
            choice.width, choice.bucket_min, choice.surplus = RAGGED, bucket, surplus


@kernel
def _bucket_of(cumulative: float) -> int:
    return min(int(cumulative * BUCKETS), BUCKETS - 1)


@kernel
def misses_graph(governor: Governor, batch: int, width: int) -> bool:
    return batch > governor.abilities.graph_batches[width]


@kernel
def _price(governor: Governor, batch: int, verified: int, share: float, missed: bool) -> float:
    """Return a step's expected time, in the tokens that the engine would generate in it."""
    time_ns = share * _mixed_ns(governor, batch, float(verified)) if share else 0.0
    if share < 1:
        miss = 1.0 if missed and governor.abilities.has_graphs else 0.0
        tokens = plain_tokens(governor, batch)
        time_ns += (1 - share) * costs.step_ns(governor.costs, tokens, float(verified), 0.0, miss)
    return time_ns * governor.tokens_per_ns


@kernel
def _decode_ns(governor: Governor, batch: int, verified: float, missed: float) -> float:
    """Return a usual step's time less its prefill's, which no draft can save."""
    model, share, tokens = governor.costs, mixed_share(governor), plain_tokens(governor, batch)
    miss = missed if governor.abilities.has_graphs else 0.0
    time_ns = (1 - share) * costs.step_ns(model, tokens, verified, 0.0, miss)
    if share:
        decoding = costs.decode_share(model, tokens + verified, governor.traffic.prefill_tokens)
        time_ns += share * decoding * _mixed_ns(governor, batch, verified)
    return time_ns


@kernel
def _mixed_ns(governor: Governor, batch: int, verified: float) -> float:
    miss = 1.0 if governor.abilities.has_graphs else 0.0
    tokens, prefill = plain_tokens(governor, batch), governor.traffic.prefill_tokens
    return costs.step_ns(governor.costs, tokens, verified, prefill, miss)


@kernel
def _worth_in_a_drain(batch: int, rows_share: float) -> float:
    """Return a token's worth in a batch that is not refilled, relative to one that is.

    The token still saves its own row. But it saves a step's fixed cost only if its request ends
    last, which those with good drafts seldom do. So it gets half of its share of that cost.
    """
    rows_part = min(rows_share, 1.0)
    return rows_part + (1 - rows_part) * (1 + 1 / batch) / 2

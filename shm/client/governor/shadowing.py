"""Choose draft lengths in shadow mode, as the governor would if the drafts were verified.

Requests leave their drafts at different times, so no real step has a batch of new ones. As many
drafts as the batch has rows are taken as one step, and its choice applies to the next drafts.
"""

from typing import Final

from ngramd.shm.client.governor import costs
from ngramd.shm.client.governor.choice import (
    choose,
    clear_offers,
    count_chosen,
    mixed_share,
    offer,
    plain_tokens,
    set_prices,
)
from ngramd.shm.client.governor.learning import average_span
from ngramd.shm.client.governor.state import Governor
from ngramd.shm.client.governor.verifier import RAGGED
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import clear_struct

# These are about what benchmarks/latency/suffix_step.py measures.
_WAIT_NS: Final = 20_000
_ROW_WAIT_NS: Final = 3000


@kernel
def choose_length(governor: Governor, length: int, k: int) -> int:
    """Return how much of a draft would be verified. `governor.cumulative` describes the draft."""
    imagined, choice = governor.shadow_step, governor.choice
    if imagined.rows == 0:
        clear_offers(governor.offers, k, governor.head_len)
    for position in range(length):
        offer(governor.offers, position, governor.cumulative[position + 1], 1)
    imagined.rows += 1
    if imagined.rows >= governor.last_batch:
        _end_step(governor, k)
    chosen = count_chosen(choice, governor.cumulative, 1, length)
    positions = chosen if choice.width == RAGGED else choice.width
    imagined.verified += max(positions - governor.head_len, 0)
    return chosen


@kernel
def _end_step(governor: Governor, k: int) -> None:
    """Average the imagined step as `learning.py` does a real one, and choose for the next."""
    imagined, traffic, choice = governor.shadow_step, governor.traffic, governor.choice
    batch, width = imagined.rows, max(choice.width, governor.head_len)
    governor.shadow_steps += 1
    span = min(governor.shadow_steps, average_span(batch))
    accepted = traffic.head_accepted + imagined.gained / batch
    traffic.accepted += (accepted - traffic.accepted) / span
    traffic.verified += (imagined.verified / batch - traffic.verified) / span
    traffic.drafting_share += (min(imagined.verified, 1) - traffic.drafting_share) / span
    if imagined.verified:
        missed = choice.width == RAGGED or batch > governor.abilities.graph_batches[width]
        traffic.missed_share += (missed - traffic.missed_share) / span
    clear_struct(imagined)
    governor.wait_ns = max(_WAIT_NS + _ROW_WAIT_NS * batch - governor.hidden_ns, 0)
    costs.draw_terms(governor.costs, plain_tokens(governor, batch), 0.0)
    set_prices(governor, batch)
    choose(governor, batch, k, mixed_share(governor), choice)

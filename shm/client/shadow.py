"""Run shadow mode: ask for drafts without waiting, and count what the engine would have accepted.

A request's draft is followed through its next tokens, until one of them leaves it. With speculation
those would all have come from one step. The next draft is the one for the history at that point. It
is judged against the history, so a reply that comes some steps late counts all the same.
"""

from typing import Final

from ngramd.shm.client.counters import count_shadow_tokens
from ngramd.shm.client.governor import shadowing
from ngramd.shm.client.governor.calibration import calibrated, learn_outcome
from ngramd.shm.client.histories import contains, useful_draft_len
from ngramd.shm.client.state import SHADOW_ASKS_MAX, SLOT_MASK, Lane, Owner, Request, Step
from ngramd.shm.client.upload import ASK_TOKENS_MAX, send_history, unsent
from ngramd.shm.limits import DRAFT_LEN_MAX, SHADOW
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import words
from ngramd.shm.native.token_buffer import reserve
from ngramd.shm.wire import records
from ngramd.shm.wire.lane import notify_peer, room

# A request's draft is kept as three runs of DRAFT_LEN_MAX words.
_CONFIDENCES: Final = DRAFT_LEN_MAX
_PARENTS: Final = 2 * DRAFT_LEN_MAX


@kernel
def ask_in_shadow(owner: Owner, step: Step, lane: Lane) -> None:
    """Ask for each of the lane's rows that is not inside a draft, as far as the rings have room."""
    port, written, k = lane.port, lane.port.written, min(owner.shadow.k, owner.switch.draft_len_max)
    asks_max = port.incoming.size // records.reply_words(records.TREE_DRAFT, owner.shadow.k)
    for index in range(step.batch if k else 0):
        slot = step.rows[index].handle & SLOT_MASK
        request = owner.requests[slot]
        if request.worker != lane.worker or request.is_refused:
            continue
        _follow(owner, request)
        if request.shadow.is_followed or not lane.is_open or lane.is_behind:
            continue
        needs_upload = request.epoch != lane.epoch or unsent(request) > ASK_TOKENS_MAX
        has_room = lane.asks_in_flight < min(asks_max, SHADOW_ASKS_MAX)
        if not has_room or (needs_upload and not send_history(owner, lane, slot)):
            continue
        if room(port) >= records.ASK_WORDS + unsent(request):
            number, history = lane.shadow_asks % SHADOW_ASKS_MAX, request.history
            asked = owner.shadow.asks[lane.worker * SHADOW_ASKS_MAX + number]
            asked.handle, asked.history_len = request.handle, history.length
            budget = records.pack_budget(useful_draft_len(request, k), 0)
            row = records.FIRST_SHADOW_ROW + number
            records.put_ask(
                port, records.ASK, slot, step.number, row, budget, history, request.sent
            )
            request.sent = history.length
            lane.shadow_asks, lane.asks_in_flight = lane.shadow_asks + 1, lane.asks_in_flight + 1
    notify_peer(port, written)


@kernel
def take_shadow_reply(owner: Owner, lane: Lane, reply: records.Received) -> None:
    """Start to follow a draft, unless its position lies inside the last one."""
    number = (reply.row - records.FIRST_SHADOW_ROW) % SHADOW_ASKS_MAX
    asked = owner.shadow.asks[lane.worker * SHADOW_ASKS_MAX + number]
    request = owner.requests[asked.handle & SLOT_MASK]
    if owner.switch.mode != SHADOW or not 0 < asked.handle == request.handle:
        return
    if reply.kind == records.RESEND:
        request.epoch = -1  # It matches no lane, so the request is opened again.
    _follow(owner, request)
    shadow = request.shadow
    is_next = (
        not shadow.is_followed and shadow.cursor <= asked.history_len <= request.history.length
    )
    if is_next and reserve(shadow.draft, 3 * DRAFT_LEN_MAX):
        _copy_draft(request, lane, reply)
        shadow.cursor, shadow.node, shadow.depth = asked.history_len, -1, 0
        shadow.is_followed, shadow.switch_changes = True, owner.switch.changes
        shadow.verified = _choose_length(owner, request) if owner.governor.is_on else shadow.length
        _follow(owner, request)


@kernel
def _copy_draft(request: Request, lane: Lane, reply: records.Received) -> None:
    draft, is_tree = words(request.shadow.draft.span), reply.kind == records.TREE_DRAFT
    request.shadow.length = reply.length
    for node in range(reply.length):
        draft[node] = records.received_token(lane.port, reply, node)
        draft[_CONFIDENCES + node] = 0
        if is_tree or reply.kind == records.SCORED_DRAFT:
            draft[_CONFIDENCES + node] = records.received_confidence(lane.port, reply, node)
        parent = records.received_parent(lane.port, reply, node) if is_tree else node - 1
        draft[_PARENTS + node] = min(parent, node - 1)


@kernel
def _choose_length(owner: Owner, request: Request) -> int:
    governor, draft = owner.governor, words(request.shadow.draft.span)
    governor.cumulative[0] = 1
    for node in range(request.shadow.length):
        probability = calibrated(governor.calibration, draft[_CONFIDENCES + node])
        governor.cumulative[node + 1] = (
            governor.cumulative[draft[_PARENTS + node] + 1] * probability
        )
    k = min(owner.shadow.k, owner.switch.draft_len_max)
    return shadowing.choose_length(governor, request.shadow.length, k)


@kernel
def _follow(owner: Owner, request: Request) -> None:
    """Compare the request's draft with the tokens that have come since it was last compared."""
    shadow, draft, governor = request.shadow, words(request.shadow.draft.span), owner.governor
    shadow.is_followed &= shadow.switch_changes == owner.switch.changes
    gained = 0
    while shadow.is_followed and shadow.cursor < request.history.length:
        token, parent = words(request.history.span)[shadow.cursor], shadow.node
        for node in range(parent + 1, shadow.length):
            if draft[_PARENTS + node] == parent:
                if governor.is_on:
                    confidence = draft[_CONFIDENCES + node]
                    learn_outcome(governor.calibration, confidence, draft[node] == token)
                if draft[node] == token and node < shadow.verified:
                    shadow.node = node
        shadow.is_followed = shadow.node != parent and not contains(request.banned_tokens, token)
        shadow.cursor, shadow.depth = shadow.cursor + 1, shadow.depth + shadow.is_followed
        # A draft head is taken to have had all of its tokens right here.
        gained += shadow.is_followed and shadow.depth > governor.head_len
    if gained:
        shadow.gained += gained
        governor.shadow_step.gained += gained
        count_shadow_tokens(owner, request, gained)

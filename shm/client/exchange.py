"""The client's half of a lane: open it, send histories and asks, and receive drafts.

The client announces a new epoch and leaves the rings alone. The worker forgets the lane's
requests and announces the same epoch. Either party closes the lane by announcing the epoch's
negative: a client when it leaves, a worker when it is new, has read nonsense, or has long heard
nothing. What a full ring won't take stays in the history for later.
"""

from typing import Final

import numpy as np

from ngramd.shm.client.drafts import confidence_place, length_place, skip_place, token_place
from ngramd.shm.client.histories import holds, parent_position, useful_depth, useful_draft_len
from ngramd.shm.client.pacing import (
    ASK_BEST,
    HOLD,
    HURRY,
    LOAD_BEFORE_SPILL,
    ROWS_ALWAYS_ASKED,
    SHED,
    choose_effort,
    hurried_load,
)
from ngramd.shm.client.responses import owe_again
from ngramd.shm.client.state import (
    NO_ROW,
    SLOT_MASK,
    WAS_SHED,
    Lane,
    Owner,
    Request,
    Row,
    SlotRange,
    Step,
)
from ngramd.shm.limits import BRANCHED
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import monotonic_ns
from ngramd.shm.native.memory import struct_at, words
from ngramd.shm.wire.lane import (
    Port,
    announce_epoch,
    own_epoch,
    peer_cpu,
    peer_epoch,
    peer_head,
    poll,
    publish,
    room,
    wake_peer,
)
from ngramd.shm.wire.records import (
    APPEND,
    APPEND_WORDS,
    ASK,
    ASK_WORDS,
    FINISH,
    FINISH_WORDS,
    HURRIED_ASK,
    LOST,
    OPEN_WORDS,
    RECORDS_PER_PUBLISH,
    RESEND,
    SCORED_DRAFT,
    STEP_MASK,
    TREE_DRAFT,
    Received,
    pack_wish,
    put_ask,
    put_finish,
    put_open,
    put_tokens,
    received_confidence,
    received_parent,
    received_token,
    reply_words,
    take_reply,
)

ASK_TOKENS_MAX: Final = 128  # More go ahead of the ASK, in chunks.
NEWEST_LEN: Final = 1024  # Of a history that goes in pieces, a step waits for this much.
_SHED_LEN_MAX: Final = 16  # Sending fewer tokens on their own costs more than it saves.
_CHUNKS_PER_RING: Final = 4  # The worker empties one while we fill the next.
_EPOCH_MASK: Final = (1 << 62) - 1
_NO_LANES_EPOCH: Final = -1  # For a request that its worker holds, but must be told of again.


@kernel
def step_of(owner: Owner) -> Step:
    step: Step = struct_at(Step, owner.step)
    return step


@kernel
def sync_lane(owner: Owner, lane: Lane) -> bool:
    """Read the worker's side of the lane, and return whether the rings may be used."""
    answer = peer_epoch(lane.port)
    if lane.epoch == 0 or lane.is_stuck:
        _reset_lane(owner, lane)
    elif answer == lane.epoch and poll(lane.port):
        lane.is_open = True
    elif lane.is_open or abs(answer) == lane.epoch:
        _reset_lane(owner, lane)
    return lane.is_open


@kernel
def advance_lane(owner: Owner, worker: int) -> bool:
    """In a step: receive and send what can be, and return whether anything moved."""
    lane = owner.lanes[worker]
    port = lane.port
    before = port.read + port.written
    if not sync_lane(owner, lane):
        return False
    if port.read < port.read_limit and not _receive_replies(owner, worker):
        _reset_lane(owner, lane)
        return False
    if lane.is_behind and lane.asks_in_flight == 0 and peer_head(port) >= lane.behind_until:
        lane.is_behind = False
    if lane.rows_awaited and lane.unasked_row != NO_ROW and not lane.is_behind:
        _send_asks(owner, lane)
    if lane.rows_awaited == 0 and owner.load > LOAD_BEFORE_SPILL:
        lane.done_ns = monotonic_ns() - owner.began_ns
    return port.read + port.written != before


@kernel
def shares_cpu(owner: Owner, lane: Lane) -> bool:
    return peer_cpu(lane.port) == owner.cpu


@kernel
def unsent(request: Request) -> int:
    return request.history.length - request.sent


@kernel
def stop_awaiting(owner: Owner, row: Row) -> None:
    row.is_awaited = False
    owner.lanes[row.worker].rows_awaited -= 1
    owner.rows_awaited -= 1


@kernel
def drop_rows(owner: Owner, lane: Lane, first: int, fate: int) -> int:
    """Go without the drafts of the lane's rows from `first` on, and return how many they are.

    A row that is shed keeps a few unsent tokens for its next ask.
    """
    step, count, index = step_of(owner), 0, first
    kept_len_max = _SHED_LEN_MAX if fate == WAS_SHED else 0
    while index != NO_ROW:
        row = step.rows[index]
        if row.is_awaited:
            stop_awaiting(owner, row)
            if unsent(owner.requests[row.handle & SLOT_MASK]) > kept_len_max:
                widen(lane.backlog, row.handle & SLOT_MASK)
            row.fate = fate
            count += 1
        index = row.next_row
    return count


@kernel
def widen(slots: SlotRange, slot: int) -> None:
    if slots.start >= slots.stop:
        slots.start, slots.stop = slot, slot + 1
    else:
        slots.start, slots.stop = min(slots.start, slot), max(slots.stop, slot + 1)


@kernel
def chunk_len_max(port: Port) -> int:
    return port.outgoing.size // _CHUNKS_PER_RING - APPEND_WORDS


@kernel
def send_backlog(owner: Owner, worker: int) -> None:
    """Send at most one ring's worth of what no step is waiting for."""
    lane = owner.lanes[worker]
    backlog = lane.backlog
    if backlog.start >= backlog.stop or not sync_lane(owner, lane) or lane.is_behind:
        return
    written = lane.port.written
    while backlog.start < backlog.stop:
        slot = backlog.start
        request = owner.requests[slot]
        if owner.finishes_owed[slot] >> worker & 1:
            if room(lane.port) < FINISH_WORDS:
                break
            put_finish(lane.port, FINISH, slot)
            owner.finishes_owed[slot] &= ~(1 << worker)
        if request.handle and request.worker == worker and not _send_history(owner, lane, slot):
            break
        backlog.start += 1
    if lane.port.written != written:
        publish(lane.port)
        wake_peer(lane.port)


@kernel
def _reset_lane(owner: Owner, lane: Lane) -> None:
    """Make the worker forget this lane's requests. Each is sent again, from its first token."""
    # Masked, because what is read from the segment may be anything.
    lane.epoch = (max(lane.epoch, abs(own_epoch(lane.port))) & _EPOCH_MASK) + 1
    lane.is_open = lane.is_stuck = False
    lane.asks_in_flight = lane.behind_until = 0
    owe_again(owner, lane.worker, lane.worker)
    lane.unasked_row = lane.first_row
    lane.backlog.start, lane.backlog.stop = 0, owner.slots_used
    announce_epoch(lane.port, lane.epoch)


@kernel
def _send_asks(owner: Owner, lane: Lane) -> None:
    """Ask for as many of the step's drafts as there is time for, and room in both rings."""
    step, port = step_of(owner), lane.port
    written = port.written
    # On another core the worker can start on the first rows. On ours it would only interrupt.
    is_parallel = not shares_cpu(owner, lane)
    # Every reply has its room beforehand, so a worker never waits for a client.
    largest_kind = TREE_DRAFT if step.sections == BRANCHED else SCORED_DRAFT
    asks_max = port.incoming.size // reply_words(largest_kind, step.k)
    asks, effort = 0, ASK_BEST
    while lane.unasked_row != NO_ROW and lane.asks_in_flight < asks_max:
        if lane.rows_asked >= ROWS_ALWAYS_ASKED and asks % RECORDS_PER_PUBLISH == 0:
            effort = ASK_BEST if owner.patience.is_endless else choose_effort(owner, lane)
            if effort == SHED:
                step.rows_shed += drop_rows(owner, lane, lane.unasked_row, WAS_SHED)
            if effort in (HOLD, SHED):
                break
        row = step.rows[lane.unasked_row]
        slot = row.handle & SLOT_MASK
        request = owner.requests[slot]
        is_due = row.is_awaited and row.asked_epoch != lane.epoch
        if is_due and request.handle != row.handle:  # Finished in mid-step.
            stop_awaiting(owner, row)
        elif is_due:
            is_far_ahead = request.epoch != lane.epoch or unsent(request) > ASK_TOKENS_MAX
            if is_far_ahead and not _send_history(owner, lane, slot):
                break
            if room(port) < ASK_WORDS + unsent(request):
                break
            _ask(step, lane, request, effort)
            asks += 1
            if asks % RECORDS_PER_PUBLISH == 1 and is_parallel:
                publish(port)
                if asks == 1:
                    wake_peer(port)
        lane.unasked_row = row.next_row
    if port.written != written:
        publish(port)
        wake_peer(port)


@kernel
def _ask(step: Step, lane: Lane, request: Request, effort: int) -> None:
    load = hurried_load(request.load) if effort == HURRY else request.load
    kind = HURRIED_ASK if load < request.load else ASK
    slot, history, row = request.handle & SLOT_MASK, request.history, lane.unasked_row
    wish = pack_wish(useful_draft_len(request, step.asked_k), step.floor)
    put_ask(lane.port, kind, slot, step.number, row, wish, history, request.sent)
    request.sent = history.length
    step.rows[row].asked_epoch = lane.epoch
    step.rows_hurried += kind == HURRIED_ASK
    lane.asks_in_flight += 1
    lane.rows_asked += 1
    lane.load_asked += load
    lane.load_unasked -= request.load


@kernel
def _send_history(owner: Owner, lane: Lane, slot: int) -> bool:
    """Return whether the worker has now been sent all of it that a step waits for."""
    port, request = lane.port, owner.requests[slot]
    if request.epoch != lane.epoch:
        if room(port) < OPEN_WORDS + request.terms.length:
            return False
        request.sent = request.first_sent = 0
        # The worker may have none of the response in the corpus, and stores it from its start.
        older_len = request.prompt_len if request.shares else request.history.length
        if request.takes_pieces and older_len > owner.patience.whole_len_max:
            request.sent = request.first_sent = older_len - NEWEST_LEN
            widen(lane.owed_pieces, slot)
        lengths = request.history.length, request.prompt_len, request.sent
        put_open(port, slot, lengths, owner.patience.is_endless, request.terms)
        request.epoch, request.is_lost = lane.epoch, False
        owner.finishes_owed[slot] &= ~(1 << request.worker)  # An OPEN replaces the slot's former.
    while unsent(request):
        count = min(unsent(request), chunk_len_max(port))
        if room(port) < APPEND_WORDS + count:
            return False
        put_tokens(port, APPEND, slot, request.history, request.sent, count)
        request.sent += count
        if unsent(request):
            publish(port)
    return True


@kernel
def _receive_replies(owner: Owner, worker: int) -> bool:
    """Read every reply that has come. False if one is malformed."""
    step, lane, reply = step_of(owner), owner.lanes[worker], owner.reply
    while lane.port.read < lane.port.read_limit:
        if not take_reply(lane.port, reply) or lane.asks_in_flight == 0:
            return False
        lane.asks_in_flight -= 1
        if lane.is_behind:  # It comes too late.
            continue
        if reply.step != step.number & STEP_MASK or not 0 <= reply.row < step.batch:
            return False
        row = step.rows[reply.row]
        if row.worker != worker or reply.length > step.k:
            return False
        if not row.is_awaited:
            continue
        request = owner.requests[row.handle & SLOT_MASK]
        is_wanted = request.handle == row.handle  # Or it was finished in mid-step.
        if is_wanted and reply.kind == RESEND:
            request.epoch, row.asked_epoch = _NO_LANES_EPOCH, 0
            lane.unasked_row = lane.first_row
            continue
        if is_wanted and reply.kind == TREE_DRAFT:
            if not (request.wants_trees and _cut_tree(owner, request, lane.port, reply)):
                return False
        elif is_wanted and reply.kind != LOST:
            _cut_draft(step, request, lane.port, reply)
        elif is_wanted:
            request.is_lost = True
        stop_awaiting(owner, row)
    return True


@kernel
def _cut_draft(step: Step, request: Request, port: Port, reply: Received) -> None:
    """Take as much as the request allows. The client cuts, so that it need not trust a worker."""
    packed, history_len = words(step.packed_drafts.span), request.history.length
    tokens, first = words(request.history.span), token_place(step.batch, step.k, reply.row)
    length_max = _depth_max(request, reply)
    length, vocab_size = 0, request.vocab_size
    while length < length_max:
        token = received_token(port, reply, length)
        if not 0 <= token < vocab_size or holds(request.banned_tokens, token):
            break
        packed[np.uint64(first + length)] = tokens[np.uint64(history_len + length)] = token
        length += 1
        if holds(request.stop_tokens, token):
            break
    packed[length_place(reply.row)] = request.draft_len = length
    first = confidence_place(step.batch, step.k, reply.row)
    for place in range(length if reply.kind == SCORED_DRAFT else 0):
        packed[first + place] = received_confidence(port, reply, place)
    if request.wants_trees:
        _note_parents(step, request, reply.row)


@kernel
def _cut_tree(owner: Owner, request: Request, port: Port, reply: Received) -> bool:
    """As `_cut_draft`. A node that is cut takes its descendants along. False if it is no tree."""
    step, nodes = step_of(owner), owner.cut_nodes
    for place in range(reply.length):
        if received_parent(port, reply, place) >= place:
            return False
    packed, history_len = words(step.packed_drafts.span), request.history.length
    tokens, first = words(request.history.span), token_place(step.batch, step.k, reply.row)
    first_confidence = confidence_place(step.batch, step.k, reply.row)
    first_skip = skip_place(step.batch, step.k, reply.row)
    length, depth_max = 0, _depth_max(request, reply)
    for place in range(min(reply.length, request.draft_len_max)):
        token, parent = received_token(port, reply, place), received_parent(port, reply, place)
        has_parent = 0 <= parent < place  # The ring may have changed since the check.
        room, nodes[place].room = nodes[parent].room if has_parent else depth_max, 0
        if room > 0 and 0 <= token < request.vocab_size and not holds(request.banned_tokens, token):
            packed[first + length] = tokens[history_len + length] = token
            packed[first_confidence + length] = received_confidence(port, reply, place)
            packed[first_skip + length] = length - 1 - nodes[parent].place if has_parent else length
            nodes[place].place, length = length, length + 1
            nodes[place].room = 0 if holds(request.stop_tokens, token) else room - 1
    packed[length_place(reply.row)] = request.draft_len = length
    _note_parents(step, request, reply.row)
    return True


@kernel
def _depth_max(request: Request, reply: Received) -> int:
    return min(useful_depth(request, reply.length), request.max_model_len - request.history.length)


@kernel
def _note_parents(step: Step, request: Request, row: int) -> None:
    packed, first = words(step.packed_drafts.span), skip_place(step.batch, step.k, row)
    request.guess_len = request.draft_len
    for place in range(request.guess_len):
        parent = place - 1 - packed[first + place]
        words(request.history.span)[parent_position(request, place)] = parent

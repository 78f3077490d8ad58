"""Ask a lane's worker for a step's drafts, and check and cut the drafts that come back."""

from typing import Final

import numpy as np

from ngramd.shm.client import drafts, pacing, shadow, state
from ngramd.shm.client.histories import contains, saved_parent_index, useful_depth, useful_draft_len
from ngramd.shm.client.lanes import reset_lane, shares_cpu, sync_lane, widen
from ngramd.shm.client.state import NO_ROW, SLOT_MASK, Lane, Owner, Request, Row, Step
from ngramd.shm.client.upload import ASK_TOKENS_MAX, send_history, unsent
from ngramd.shm.limits import BRANCHED
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import monotonic_ns
from ngramd.shm.native.memory import struct_at, words
from ngramd.shm.wire import records
from ngramd.shm.wire.lane import Port, notify_peer, peer_read, publish, room, wake_peer

_SHED_LEN_MAX: Final = 16  # Sending fewer tokens on their own costs more than it saves.
_NO_LANES_EPOCH: Final = -1  # It matches no lane, so the request is opened again.


@kernel
def step_of(owner: Owner) -> Step:
    step: Step = struct_at(Step, owner.step)
    return step


@kernel
def advance_lane(owner: Owner, worker: int) -> bool:
    """Receive and send what the lane allows in this step. Return whether anything moved."""
    lane = owner.lanes[worker]
    port = lane.port
    before = port.read + port.written
    if not sync_lane(owner, lane):
        return False
    if port.read < port.read_limit and not _receive_replies(owner, worker):
        reset_lane(owner, lane)
        return False
    if lane.is_behind and lane.asks_in_flight == 0 and peer_read(port) >= lane.behind_until:
        lane.is_behind = False
    if lane.rows_awaited and lane.unasked_row != NO_ROW and not lane.is_behind:
        _send_asks(owner, lane)
    if lane.rows_awaited == 0 and owner.load > pacing.LOAD_BEFORE_SPILL:
        lane.done_ns = monotonic_ns() - owner.began_ns
    return port.read + port.written != before


@kernel
def give_up_on(owner: Owner, lane: Lane) -> None:
    """Count the lane's awaited rows as late, and ask it nothing until it has caught up."""
    if not lane.is_behind:
        lane.is_behind, lane.behind_until = True, lane.port.written
    step_of(owner).rows_missed += _drop_rows(owner, lane, lane.first_row, state.WAS_LATE)


@kernel
def _stop_awaiting(owner: Owner, row: Row) -> None:
    row.is_awaited = False
    owner.lanes[row.worker].rows_awaited -= 1
    owner.rows_awaited -= 1


@kernel
def _drop_rows(owner: Owner, lane: Lane, first: int, drop_reason: int) -> int:
    """Give up on the lane's rows from `first` on, and return how many were still awaited.

    A row that is shed keeps a few unsent tokens for its next ASK.
    """
    step, count, index = step_of(owner), 0, first
    kept_len_max = _SHED_LEN_MAX if drop_reason == state.WAS_SHED else 0
    while index != NO_ROW:
        row = step.rows[index]
        if row.is_awaited:
            _stop_awaiting(owner, row)
            if unsent(owner.requests[row.handle & SLOT_MASK]) > kept_len_max:
                widen(lane.backlog, row.handle & SLOT_MASK)
            row.drop_reason = drop_reason
            count += 1
        index = row.next_row
    return count


@kernel
def _send_asks(owner: Owner, lane: Lane) -> None:
    """Ask for as many of the step's drafts as there is time for, and room in both rings."""
    step, port = step_of(owner), lane.port
    written = port.written
    # On another core the worker can start on the first rows. On ours it would only interrupt.
    is_parallel = not shares_cpu(owner, lane)
    # Room for every reply is reserved here, so a worker never waits for a client.
    largest_kind = records.TREE_DRAFT if step.sections == BRANCHED else records.SCORED_DRAFT
    asks_max = port.incoming.size // records.reply_words(largest_kind, max(step.k, owner.shadow.k))
    asks, effort = 0, pacing.ASK_BEST
    while lane.unasked_row != NO_ROW and lane.asks_in_flight < asks_max:
        if lane.rows_asked >= pacing.ROWS_ALWAYS_ASKED and asks % records.RECORDS_PER_PUBLISH == 0:
            effort = pacing.choose_effort(owner, lane)
            if effort == pacing.SHED:
                step.rows_shed += _drop_rows(owner, lane, lane.unasked_row, state.WAS_SHED)
            if effort in (pacing.HOLD, pacing.SHED):
                break
        row = step.rows[lane.unasked_row]
        slot = row.handle & SLOT_MASK
        request = owner.requests[slot]
        is_due = row.is_awaited and row.asked_epoch != lane.epoch
        if is_due and request.handle != row.handle:  # It was finished in mid-step.
            _stop_awaiting(owner, row)
        elif is_due:
            needs_upload = request.epoch != lane.epoch or unsent(request) > ASK_TOKENS_MAX
            if needs_upload and not send_history(owner, lane, slot):
                break
            if room(port) < records.ASK_WORDS + unsent(request):
                break
            _ask(step, lane, request, effort)
            asks += 1
            if asks % records.RECORDS_PER_PUBLISH == 1 and is_parallel:
                publish(port)
                if asks == 1:
                    wake_peer(port)
        lane.unasked_row = row.next_row
    notify_peer(port, written)


@kernel
def _ask(step: Step, lane: Lane, request: Request, effort: int) -> None:
    load = (request.load + 1) // 2 if effort == pacing.HURRY else request.load
    kind = records.HURRIED_ASK if load < request.load else records.ASK
    slot, history, row = request.handle & SLOT_MASK, request.history, lane.unasked_row
    budget = records.pack_budget(useful_draft_len(request, step.asked_k), step.confidence_min)
    records.put_ask(lane.port, kind, slot, step.number, row, budget, history, request.sent)
    request.sent = history.length
    step.rows[row].asked_epoch = lane.epoch
    step.rows_hurried += kind == records.HURRIED_ASK
    lane.asks_in_flight += 1
    lane.rows_asked += 1
    lane.load_asked += load
    lane.load_unasked -= request.load


@kernel
def _receive_replies(owner: Owner, worker: int) -> bool:
    """Read every reply that has arrived. Return False if one is malformed."""
    step, lane, reply = step_of(owner), owner.lanes[worker], owner.reply
    while lane.port.read < lane.port.read_limit:
        if not records.take_reply(lane.port, reply) or lane.asks_in_flight == 0:
            return False
        lane.asks_in_flight -= 1
        if reply.row >= records.FIRST_SHADOW_ROW:
            shadow.take_shadow_reply(owner, lane, reply)
            continue
        if lane.is_behind:  # The reply is for a step that has ended.
            continue
        if reply.step != step.number & records.STEP_MASK or not 0 <= reply.row < step.batch:
            return False
        row = step.rows[reply.row]
        if row.worker != worker or reply.length > step.k:
            return False
        if not row.is_awaited:
            continue
        request = owner.requests[row.handle & SLOT_MASK]
        is_wanted = request.handle == row.handle  # Or it was finished in mid-step.
        if is_wanted and reply.kind == records.RESEND:
            request.epoch, row.asked_epoch = _NO_LANES_EPOCH, 0
            lane.unasked_row = lane.first_row
            continue
        if is_wanted and reply.kind == records.TREE_DRAFT:
            if not (request.wants_trees and _cut_tree(owner, request, lane.port, reply)):
                return False
        elif is_wanted and reply.kind != records.LOST:
            _cut_draft(step, request, lane.port, reply)
        elif is_wanted:
            request.is_lost = True
        _stop_awaiting(owner, row)
    return True


@kernel
def _cut_draft(step: Step, request: Request, port: Port, reply: records.Received) -> None:
    """Copy a chain, cut to the request's limits. The client cuts so as not to trust a worker."""
    packed, history_len = words(step.packed_drafts.span), request.history.length
    tokens, first = words(request.history.span), drafts.token_index(step.batch, step.k, reply.row)
    length_max = _depth_max(request, reply)
    length, vocab_size = 0, request.vocab_size
    while length < length_max:
        token = records.received_token(port, reply, length)
        if not 0 <= token < vocab_size or contains(request.banned_tokens, token):
            break
        packed[np.uint64(first + length)] = tokens[np.uint64(history_len + length)] = token
        length += 1
        if contains(request.stop_tokens, token):
            break
    packed[drafts.length_index(reply.row)] = request.draft_len = length
    first = drafts.confidence_index(step.batch, step.k, reply.row)
    for position in range(length if reply.kind == records.SCORED_DRAFT else 0):
        packed[first + position] = records.received_confidence(port, reply, position)
    if request.wants_trees:
        _save_parents(step, request, reply.row)


@kernel
def _cut_tree(owner: Owner, request: Request, port: Port, reply: records.Received) -> bool:
    """Copy a tree, less any disallowed node and its descendants. Return False if it is no tree."""
    step, nodes = step_of(owner), owner.cut_nodes
    for node in range(reply.length):
        if records.received_parent(port, reply, node) >= node:
            return False
    packed, history_len = words(step.packed_drafts.span), request.history.length
    tokens, first = words(request.history.span), drafts.token_index(step.batch, step.k, reply.row)
    first_confidence = drafts.confidence_index(step.batch, step.k, reply.row)
    first_offset = drafts.parent_offset_index(step.batch, step.k, reply.row)
    length, depth_max = 0, _depth_max(request, reply)
    for node in range(min(reply.length, request.draft_len_max)):
        token = records.received_token(port, reply, node)
        parent = records.received_parent(port, reply, node)
        has_parent = 0 <= parent < node  # The ring may have changed since the check.
        room, nodes[node].room = nodes[parent].room if has_parent else depth_max, 0
        is_valid = room > 0 and 0 <= token < request.vocab_size
        if is_valid and not contains(request.banned_tokens, token):
            packed[first + length] = tokens[history_len + length] = token
            packed[first_confidence + length] = records.received_confidence(port, reply, node)
            parent_position = nodes[parent].position if has_parent else -1
            packed[first_offset + length] = length - 1 - parent_position
            nodes[node].position, length = length, length + 1
            nodes[node].room = 0 if contains(request.stop_tokens, token) else room - 1
    packed[drafts.length_index(reply.row)] = request.draft_len = length
    _save_parents(step, request, reply.row)
    return True


@kernel
def _depth_max(request: Request, reply: records.Received) -> int:
    return min(useful_depth(request, reply.length), request.max_model_len - request.history.length)


@kernel
def _save_parents(step: Step, request: Request, row: int) -> None:
    packed = words(step.packed_drafts.span)
    first = drafts.parent_offset_index(step.batch, step.k, row)
    request.untrimmed_len = request.draft_len
    for node in range(request.untrimmed_len):
        parent = node - 1 - packed[first + node]
        words(request.history.span)[saved_parent_index(request, node)] = parent

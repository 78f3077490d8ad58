"""Send a request's history to its worker.

A short history goes whole, before its first draft. Of a long one only the newest tokens do, and the
older ones follow in chunks after each step. What a full ring does not take waits in the history.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final

import numpy as np

from ngramd.shm import arguments
from ngramd.shm.client import codes
from ngramd.shm.client.lanes import sync_lane, widen
from ngramd.shm.client.responses import flush_unacked
from ngramd.shm.client.state import SLOT_MASK, Chunk, Lane, Owner, Request
from ngramd.shm.limits import PADDING
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import free
from ngramd.shm.native.memory import copy_words, struct_at, words
from ngramd.shm.native.token_buffer import release
from ngramd.shm.wire import records
from ngramd.shm.wire.lane import Port, notify_peer, publish, room
from ngramd.shm.wire.layout import TOKEN_RING_WORDS_MAX

if TYPE_CHECKING:
    from ngramd.shm.client.attachment import Attachment

ASK_TOKENS_MAX: Final = 128  # If there are more new tokens, they go ahead of the ASK in APPENDs.
NEWEST_LEN: Final = 1024  # A step waits for only this much of a history that goes in chunks.
_CHUNKS_PER_RING: Final = 4  # The worker empties one while we fill the next.
_READ_LEN_MAX: Final = TOKEN_RING_WORDS_MAX  # More could not be sent before the next step.


@kernel
def unsent(request: Request) -> int:
    return request.history.length - request.sent


@kernel
def send_history(owner: Owner, lane: Lane, slot: int) -> bool:
    """Send what a step needs of a history, opening it first if need be. Return whether all fit."""
    port, request = lane.port, owner.requests[slot]
    if request.epoch != lane.epoch:
        if room(port) < records.OPEN_WORDS + request.encoded_options.length:
            return False
        request.sent = request.first_sent = 0
        # The worker may have none of the response in the corpus, and stores it from its start.
        older_len = request.prompt_len if request.shares else request.history.length
        if request.takes_chunks and older_len > owner.wait_policy.whole_len_max:
            request.sent = request.first_sent = older_len - NEWEST_LEN
            widen(lane.pending_chunks, slot)
        lengths = request.history.length, request.prompt_len, request.sent
        is_blocking = owner.wait_policy.is_blocking
        records.put_open(port, slot, lengths, is_blocking, request.encoded_options)
        request.epoch, request.is_lost = lane.epoch, False
        owner.pending_finishes[slot] &= ~(1 << request.worker)  # An OPEN implies a FINISH.
    while unsent(request):
        count = min(unsent(request), _chunk_len_max(port))
        if room(port) < records.APPEND_WORDS + count:
            return False
        records.put_tokens(port, records.APPEND, slot, request.history, request.sent, count)
        request.sent += count
        if unsent(request):
            publish(port)
    return True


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
        if owner.pending_finishes[slot] >> worker & 1:
            if room(lane.port) < records.FINISH_WORDS:
                break
            records.put_finish(lane.port, records.FINISH, slot)
            owner.pending_finishes[slot] &= ~(1 << worker)
        if request.handle and request.worker == worker and not send_history(owner, lane, slot):
            break
        backlog.start += 1
    notify_peer(lane.port, written)


@kernel
def take_chunk(owner: Owner, address: int) -> None:
    """Copy a chunk of a borrowed prompt into its history, to be sent after the next step."""
    chunk = struct_at(Chunk, address)
    slot, count = chunk.handle & SLOT_MASK, chunk.tokens.length
    request = owner.requests[slot]
    request.missing_len -= count
    copy_words(words(chunk.tokens.span), 0, words(request.history.span), request.missing_len, count)
    release(chunk.tokens)
    free(address)
    widen(owner.lanes[request.worker].pending_chunks, slot)


@kernel
def _send_chunks(owner: Owner, worker: int) -> None:
    """Send older tokens, one history after another, so that each can be indexed early."""
    lane = owner.lanes[worker]
    port, pending = lane.port, lane.pending_chunks
    if not sync_lane(owner, lane) or lane.is_behind:
        return
    written = port.written
    while pending.start < pending.stop and room(port) > records.APPEND_WORDS:
        request = owner.requests[pending.start]
        is_open = request.handle and request.worker == worker and request.epoch == lane.epoch
        unsent_len = request.first_sent - request.missing_len if is_open else 0
        count = min(unsent_len, _chunk_len_max(port), room(port) - records.APPEND_WORDS)
        if count:
            request.first_sent = start = request.first_sent - count
            records.put_tokens(port, records.PREPEND, pending.start, request.history, start, count)
        else:
            pending.start += 1
    notify_peer(port, written)


@kernel
def send_pending(owner: Owner) -> None:
    """Send the backlog, the chunks and the finished responses, as far as the rings allow."""
    for worker in range(owner.workers):
        lane = owner.lanes[worker]
        if lane.backlog.start < lane.backlog.stop:
            send_backlog(owner, worker)
        if lane.pending_chunks.start < lane.pending_chunks.stop:
            _send_chunks(owner, worker)
    flush_all_unacked(owner)


@kernel
def _chunk_len_max(port: Port) -> int:
    return port.outgoing.size // _CHUNKS_PER_RING - records.APPEND_WORDS


@kernel
def flush_all_unacked(owner: Owner) -> None:
    for worker in range(owner.workers if owner.unacked_words else 0):
        has_unacked = owner.sent_responses[worker].first or owner.unsent_responses[worker].first
        if has_unacked and sync_lane(owner, owner.lanes[worker]):
            flush_unacked(owner, worker)


def queue_prompt(queue: Callable[[Any], int], prompt: Any) -> int:
    """Call `queue` with the prompt, which is converted only if compiled code cannot read it."""
    status = queue(prompt) if isinstance(prompt, list) else codes.UNCOMMON_FORM
    return queue(arguments.as_prompt(prompt)) if status == codes.UNCOMMON_FORM else status


class BorrowedPrompts:
    """Read borrowed prompts backwards from their ends, one chunk after each step.

    Opening 8 prompts of 128k tokens adds 1.0 ms to a step, and 7.8 ms without borrowing
    (benchmarks/latency/long_prompts.py).
    """

    def __init__(self, attachment: "Attachment") -> None:
        self._attachment = attachment
        self._caller = attachment.state.caller
        self.prompts: dict[int, Any] = {}  # By handle.

    def add(self, handle: int, prompt: Any) -> None:
        self._caller.has_borrowed = True
        self.prompts[handle] = prompt

    def read_more(self) -> None:
        """Queue as many of the unread tokens as the next step could send."""
        budget = _READ_LEN_MAX
        while self.prompts and budget:
            handle = next(iter(self.prompts))
            slot_state = self._caller.slots[handle & SLOT_MASK]
            stop = slot_state.missing_len if slot_state.handle == handle else 0
            count = min(stop, budget)
            budget -= count
            try:
                if count:
                    self._queue_chunk(handle, stop - count, stop)
            except Exception as error:  # The prompt is at fault, so the step must not fail.
                message = "drafting without the first %d tokens of a prompt: %s"
                self._attachment.logger.error(message, stop, error)
                # A worker indexes a history only once it is whole, so send padding instead.
                self.prompts[handle] = np.broadcast_to(np.int32(PADDING), stop)
                break
            if count == stop:
                del self.prompts[handle]
        self._caller.has_borrowed = bool(self.prompts)

    def _queue_chunk(self, handle: int, start: int, stop: int) -> None:
        chunk, attachment = self.prompts[handle][start:stop], self._attachment
        if len(chunk) != stop - start:
            raise ValueError("it was shortened while it was borrowed")
        queue_chunk = functools.partial(attachment.call, attachment.entries.queue_chunk, handle)
        if queue_prompt(queue_chunk, chunk) != codes.QUEUED:
            raise MemoryError("there is no memory for them")

"""Send the start of a long history, which no step waits for, a ring's worth after each step."""

from ngramd.shm.client.exchange import chunk_len_max, sync_lane, widen
from ngramd.shm.client.state import SLOT_MASK, Owner, Piece
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import free
from ngramd.shm.native.memory import copy_words, struct_at, words
from ngramd.shm.native.token_buffer import release
from ngramd.shm.wire.lane import publish, room, wake_peer
from ngramd.shm.wire.records import APPEND_WORDS, PREPEND, put_tokens


@kernel
def take_piece(owner: Owner, address: int) -> None:
    """Of a borrowed prompt. It is sent after the next step."""
    piece = struct_at(Piece, address)
    slot, count = piece.handle & SLOT_MASK, piece.tokens.length
    request = owner.requests[slot]
    request.missing_len -= count
    copy_words(words(piece.tokens.span), 0, words(request.history.span), request.missing_len, count)
    release(piece.tokens)
    free(address)
    widen(owner.lanes[request.worker].owed_pieces, slot)


@kernel
def send_pieces(owner: Owner, worker: int) -> None:
    """One history after another, so that each can be indexed as soon as may be."""
    lane = owner.lanes[worker]
    port, owed = lane.port, lane.owed_pieces
    if not sync_lane(owner, lane) or lane.is_behind:
        return
    written = port.written
    while owed.start < owed.stop and room(port) > APPEND_WORDS:
        request = owner.requests[owed.start]
        is_held = request.handle and request.worker == worker and request.epoch == lane.epoch
        owed_len = request.first_sent - request.missing_len if is_held else 0
        count = min(owed_len, chunk_len_max(port), room(port) - APPEND_WORDS)
        if count:
            request.first_sent -= count
            put_tokens(port, PREPEND, owed.start, request.history, request.first_sent, count)
        else:
            owed.start += 1
    if port.written != written:
        publish(port)
        wake_peer(port)

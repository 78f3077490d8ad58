"""Queue a client's calls, and carry them out in order.

Whichever thread drains the queue is the owner of the client's state. Nothing here touches a Python
object, allocates one or raises, so it runs on any thread without the GIL, and no interrupt can
leave it half done.
"""

from ngramd.shm.client import codes, state
from ngramd.shm.client.counters import find_counters, find_request_counters, name_key
from ngramd.shm.client.exchange import advance_lane
from ngramd.shm.client.governor.speedup import end_batch
from ngramd.shm.client.histories import release_buffers, try_resume
from ngramd.shm.client.lanes import sync_lane, widen
from ngramd.shm.client.pacing import assign_worker
from ngramd.shm.client.responses import drop_unacked, flush_unacked, hold_response, resend_unacked
from ngramd.shm.client.state import SLOT_MASK, Owner, Queue, Request, SlotAddresses, Step
from ngramd.shm.client.step import NO_WAIT, await_drafts, begin_step, end_step
from ngramd.shm.client.upload import flush_all_unacked, send_backlog, send_pending, take_chunk
from ngramd.shm.limits import SHADOW, WORKERS_MAX
from ngramd.shm.native.atomics import exchange, load_acquire, store_release
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import free, monotonic_ns
from ngramd.shm.native.memory import address_of, clear_struct, copy_struct, struct_at
from ngramd.shm.native.token_buffer import release
from ngramd.shm.wire.layout import ClientSlot, CounterTable


@kernel
def is_full(queue: Queue) -> bool:
    # Acquire, paired with the release in `drain`: a call is not written over before it is read.
    return bool(queue.pushed - load_acquire(queue, "done") == state.CALLS_MAX)


@kernel
def push(queue: Queue, kind: int, argument: int) -> None:
    """Append a call. Only the caller may do so, and only if the queue is not full."""
    call = queue.calls[queue.pushed & (state.CALLS_MAX - 1)]
    call.kind, call.argument = kind, argument
    # Release, paired with the acquire in `drain`: the owner sees all that the call points to.
    store_release(queue, "pushed", queue.pushed + 1)


@kernel
def drain(owner: Owner, queue: Queue, waiting: int) -> None:
    """Carry out the calls in order, unless another thread is doing so.

    When waiting, it ends each step before it goes on, so a finish follows its request's last step.
    """
    if exchange(owner, "is_taken", 1):
        return
    while waiting == NO_WAIT or not owner.is_stepping or await_drafts(owner, waiting):
        if queue.done == load_acquire(queue, "pushed"):
            break
        is_async_step = (
            queue.calls[queue.done & (state.CALLS_MAX - 1)].kind == codes.ASYNC_STEP_CALL
        )
        if is_async_step and queue.done >= load_acquire(queue, "passed"):
            break
        carry_out_next(owner, queue)
    if owner.wants_flush and not (owner.is_closed or owner.is_stepping):
        owner.wants_flush = False
        flush_all_unacked(owner)
    # Release, paired with the exchange above: the next owner sees all that this one did.
    store_release(owner, "is_taken", 0)


@kernel
def carry_out_next(owner: Owner, queue: Queue) -> None:
    """Carry out one call. An async step that gets here has missed its turn, and is dropped."""
    call = queue.calls[queue.done & (state.CALLS_MAX - 1)]
    _carry_out(owner, call.kind, call.argument)
    store_release(queue, "done", queue.done + 1)


@kernel
def _carry_out(owner: Owner, kind: int, argument: int) -> None:
    if kind == codes.STEP_CALL:
        begin_step(owner, argument)
    elif kind == codes.OPEN_CALL:
        _open(owner, argument)
    elif kind == codes.FINISH_CALL:
        _finish(owner, argument & SLOT_MASK)
    elif kind == codes.CHUNK_CALL:
        take_chunk(owner, argument)
    elif kind == codes.FLUSH_CALL:
        send_pending(owner)
    elif kind == codes.HANDSHAKE_CALL:
        for worker in range(owner.workers):
            sync_lane(owner, owner.lanes[worker])
    else:  # Every other call ends a step that is under way.
        if owner.is_stepping:
            end_step(owner)
        if kind == codes.ATTACH_CALL:
            _attach(owner, struct_at(SlotAddresses, argument))
        elif kind == codes.FINISH_SHARING_CALL:
            _finish_sharing_requests(owner)
        elif kind == codes.CLOSE_CALL:
            _close(owner, struct_at(Step, argument))


@kernel
def _open(owner: Owner, address: int) -> None:
    """Open a request, or resume the one that has the same handle."""
    opened = struct_at(Request, address)
    owner.governor.woke_ns = owner.governor.woke_ns or monotonic_ns()
    slot = opened.handle & SLOT_MASK
    request = owner.requests[slot]
    if request.handle and try_resume(request, opened):
        release_buffers(opened)
    else:
        if request.handle:
            _finish(owner, slot)
        copy_struct(request, opened)
        owner.slots_used = max(owner.slots_used, slot + 1)
        assign_worker(owner, request)
        find_request_counters(owner, request)
    free(address)
    widen(owner.lanes[request.worker].backlog, slot)
    send_backlog(owner, request.worker)


@kernel
def _finish(owner: Owner, slot: int) -> None:
    request = owner.requests[slot]
    if owner.switch.mode == SHADOW and owner.step:  # Its last drafts may have come by now.
        advance_lane(owner, request.worker)
    lane, is_ended = owner.lanes[request.worker], request.epoch == 0
    if request.shares and request.history.length > request.prompt_len and not request.is_refused:
        is_ended |= hold_response(owner, request, slot, sync_lane(owner, lane))
        if lane.is_open:
            flush_unacked(owner, request.worker)
    request.handle = 0
    release_buffers(request)
    lane.load -= request.load
    if not is_ended:
        owner.pending_finishes[slot] |= 1 << request.worker
    widen(lane.backlog, slot)
    send_backlog(owner, request.worker)
    is_last = owner.governor.is_on
    for worker in range(owner.workers if is_last else 0):
        is_last &= owner.lanes[worker].load == 0
    if is_last:
        end_batch(owner)


@kernel
def _finish_sharing_requests(owner: Owner) -> None:
    for slot in range(owner.slots_used):
        if owner.requests[slot].handle and owner.requests[slot].shares:
            _finish(owner, slot)


@kernel
def _attach(owner: Owner, addresses: SlotAddresses) -> None:
    """Switch to a new segment, whose workers are then sent every request and held response."""
    owner.client_slot, owner.lock_fd = addresses.client_slot, addresses.lock_fd
    owner.workers, owner.first_worker = addresses.workers, addresses.first_worker
    engines = struct_at(CounterTable, addresses.engines)
    client_slot = struct_at(ClientSlot, owner.client_slot)
    engine = find_counters(engines, address_of(addresses.engine_name.words))
    owner.engine, owner.namespaces = address_of(engines.items[engine]), addresses.namespaces
    switch = owner.switch
    switch.table, switch.key = addresses.switches, name_key(address_of(addresses.engine_name.words))
    switch.next_check_ns, engines.items[engine].own_mode = 0, switch.own_mode
    client_slot.engine, client_slot.last_pid = engine, client_slot.pid
    store_release(client_slot, "attaches", client_slot.attaches + 1)
    for worker in range(owner.workers):
        lane = owner.lanes[worker]
        clear_struct(lane)
        copy_struct(lane.port, addresses.ports[worker])
        lane.worker = worker
    for worker in range(WORKERS_MAX):
        resend_unacked(owner, worker, worker % owner.workers)
    for slot in range(owner.slots_used):
        request = owner.requests[slot]
        request.epoch = owner.pending_finishes[slot] = 0
        if request.handle:
            assign_worker(owner, request)
            find_request_counters(owner, request)


@kernel
def _close(owner: Owner, step: Step) -> None:
    for slot in range(owner.slots_used):
        release_buffers(owner.requests[slot])
    drop_unacked(owner)
    release(step.new_tokens)
    release(step.packed_drafts)
    owner.is_closed = True

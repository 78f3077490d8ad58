"""Do the work that can wait until after a reply: storing new tokens, and indexing by drafters.

The work is done in slices of a few microseconds, so that it delays no step. Lanes take turns, so
one engine's prompts do not hold up another's.
"""

from typing import Final

from ngramd.daemon.drafters import dispatch
from ngramd.daemon.worker import requests
from ngramd.daemon.worker.state import ServedLane, ServedRequest, WorkerState
from ngramd.shm.native.arithmetic import lowest_bit
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import address_of, struct_at

# Each lane has two queues. Recent work goes first, as the next step would otherwise have to do it.
_RECENT: Final = 0
_BACKLOG: Final = 1
_RECENT_AT_ONCE: Final = 16


@kernel
def defer_work(state: WorkerState, client: int, request: ServedRequest) -> None:
    """Queue whatever work the request has. Call this after any record that brought it tokens."""
    if requests.unstored_len(request):
        _queue(state, client, request, _RECENT)
    if requests.has_work(request):
        lag = dispatch.lag(request.shown.drafter, request.shown)
        _queue(
            state, client, request, _RECENT if 0 < lag <= requests.CATCH_UP_LEN_MAX else _BACKLOG
        )


@kernel
def do_deferred_work(state: WorkerState) -> bool:
    """Do one slice for the next lane that has work. Return False if no lane has any."""
    clients = state.clients_with_work
    if clients == 0:
        return False
    later_clients = clients & (-2 << state.last_worked_client)
    client = state.last_worked_client = lowest_bit(later_clients or clients)
    lane = state.lanes[client]
    if not (_do_recent(state, client) or _do_backlog(state, lane)):
        state.clients_with_work &= ~(1 << client)
    return True


@kernel
def clear_recent(state: WorkerState, client: int) -> bool:
    """Do some of the work left by the lane's earlier steps. Return whether all is done."""
    for _ in range(_RECENT_AT_ONCE):
        _do_recent(state, client)
    return state.lanes[client].deferred[_RECENT].first == 0


@kernel
def _do_recent(state: WorkerState, client: int) -> bool:
    lane = state.lanes[client]
    if lane.deferred[_RECENT].first == 0:
        return False
    request = struct_at(ServedRequest, lane.deferred[_RECENT].first)
    requests.store_response(state, request)
    if _work_once(state, request):
        _queue(state, client, request, _BACKLOG)
    _drop_first(lane, _RECENT)
    return True


@kernel
def _do_backlog(state: WorkerState, lane: ServedLane) -> bool:
    if lane.deferred[_BACKLOG].first == 0:
        return False
    request = struct_at(ServedRequest, lane.deferred[_BACKLOG].first)
    if not _work_once(state, request):
        _drop_first(lane, _BACKLOG)
        requests.counters_of(state).unindexed_requests -= 1
    return True


@kernel
def _work_once(state: WorkerState, request: ServedRequest) -> bool:
    """Do a slice of the drafter's work, if it has any. Return whether it can do more."""
    has_worked = requests.has_work(request) and requests.work(state, request)
    return has_worked and requests.has_work(request)


@kernel
def _queue(state: WorkerState, client: int, request: ServedRequest, kind: int) -> None:
    if request.deferred >> kind & 1:
        return
    request.deferred |= 1 << kind
    request.next_queued[kind] = 0
    queue = state.lanes[client].deferred[kind]
    if queue.first:
        struct_at(ServedRequest, queue.last).next_queued[kind] = address_of(request)
    else:
        queue.first = address_of(request)
    queue.last = address_of(request)
    state.clients_with_work |= 1 << client
    if kind == _BACKLOG:
        requests.counters_of(state).unindexed_requests += 1


@kernel
def _drop_first(lane: ServedLane, kind: int) -> None:
    request = struct_at(ServedRequest, lane.deferred[kind].first)
    request.deferred &= ~(1 << kind)
    lane.deferred[kind].first = request.next_queued[kind]

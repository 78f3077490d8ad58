"""Fit a large step into its deadline, and assign requests to workers, by each lane's speed.

A lane's *pace* is its time per unit of load. The client measures it, so it includes whatever slows
a worker: other engines, a shared core, long histories. If not all rows would be ready in time they
are *hurried*, which asks for cheaper drafts. Those that would still be late are *shed*, and get no
draft. A step of little load never comes here.
"""

from typing import Final

from ngramd.shm.client.state import Lane, Owner, Request, Step
from ngramd.shm.native.arithmetic import add_multiply, scale_hash
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import monotonic_ns

LOAD_BEFORE_SPILL: Final = 64  # Waking a worker costs about as much as drafting for this much.
ROWS_ALWAYS_ASKED: Final = 64  # Per lane and step.

# What to do with a lane's next rows.
ASK_BEST: Final = 0
# Under overload, hurrying gives 2.40 tokens per step against 2.03 with shedding alone
# (benchmarks/latency/overload.py).
HURRY: Final = 1
HOLD: Final = 2  # Ask for no more until more replies have come.
SHED: Final = 3

# These are shares of the deadline. The rest is for returning the drafts, and a safety margin.
_AIM_PERCENT: Final = 50
_STOP_PERCENT: Final = 55
_LASTING_STEPS: Final = 32  # An overload of this many steps is logged.
_PACE_RATIO_MAX: Final = 2  # A lane with few rows seems slow, because of its fixed costs.
_GOLDEN_TURN: Final = 0x61C8864680B583EB  # 0.38 of 2**64: its multiples spread out evenly.


@kernel
def assign_worker(owner: Owner, request: Request) -> None:
    """Pack a small batch onto one worker. Spread a large one so that all end a step together."""
    request.worker = owner.first_worker
    if owner.lanes[request.worker].load >= LOAD_BEFORE_SPILL:
        _spill(owner, request)
    owner.lanes[request.worker].load += request.load


@kernel
def first_row_of(step: Step) -> int:
    """Return the row to start with, so that rows take turns at being hurried or shed."""
    return scale_hash(add_multiply(step.number, 0, _GOLDEN_TURN), step.batch)


@kernel
def choose_effort(owner: Owner, lane: Lane) -> int:
    """Return what to do with the lane's next rows, from when they would be answered."""
    if owner.wait_policy.is_blocking:
        return ASK_BEST
    load_in_flight = lane.load_asked * lane.asks_in_flight // lane.rows_asked
    answered_ns = monotonic_ns() - owner.began_ns + load_in_flight * lane.pace_ns
    if answered_ns + lane.load_unasked * lane.pace_ns <= _part_of_deadline(owner, _AIM_PERCENT):
        return ASK_BEST
    if answered_ns <= _part_of_deadline(owner, _STOP_PERCENT):
        return HURRY
    return HOLD if lane.asks_in_flight else SHED


@kernel
def learn_paces(owner: Owner, step: Step) -> None:
    """Update the paces at a step's end. One slow step moves a pace only a little."""
    load_asked = busy_ns = 0
    for worker in range(owner.workers):
        lane = owner.lanes[worker]
        if lane.load_asked:
            pace_ns = max(1, (lane.done_ns or owner.spent_ns) // lane.load_asked)
            known_ns = lane.pace_ns or pace_ns
            lane.pace_ns = (3 * known_ns + min(pace_ns, 2 * known_ns) + 2) // 4
            load_asked += lane.load_asked
            busy_ns += lane.load_asked * lane.pace_ns
    owner.overloaded_steps = owner.overloaded_steps + 1 if step.rows_hurried + step.rows_shed else 0
    if owner.overloaded_steps == _LASTING_STEPS and not owner.has_advised:
        wanted_ns = busy_ns // load_asked * owner.load
        workers_needed = wanted_ns // _part_of_deadline(owner, _AIM_PERCENT)
        step.workers_wanted = max(owner.workers, workers_needed) + 1
        owner.has_advised = True


@kernel
def _spill(owner: Owner, request: Request) -> None:
    """Move a request to the first worker with little load, or else the one that ends soonest."""
    best_pace_ns = 0
    for worker in range(owner.workers):
        pace_ns = owner.lanes[worker].pace_ns
        if pace_ns and not 0 < best_pace_ns < pace_ns:
            best_pace_ns = pace_ns
    best_pace_ns = max(best_pace_ns, 1)
    least_ns = -1
    for offset in range(owner.workers):
        worker = (owner.first_worker + offset) % owner.workers
        lane = owner.lanes[worker]
        busy_ns = lane.load * min(lane.pace_ns or best_pace_ns, _PACE_RATIO_MAX * best_pace_ns)
        if not 0 <= least_ns <= busy_ns:
            request.worker, least_ns = worker, busy_ns
            if lane.load < LOAD_BEFORE_SPILL:
                break


@kernel
def _part_of_deadline(owner: Owner, percent: int) -> int:
    return max(1, owner.wait_policy.wait_ns_max * percent // 100)

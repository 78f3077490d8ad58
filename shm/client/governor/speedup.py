"""Estimate how long each step's tokens take with our drafts, and how long without them.

One of the two times is measured. The other differs from it by what the cost model says of the step
that did not run: a plain one while the engine is on, and one with drafts in shadow mode. Both are
at the same batch size, and a prefill takes as long in either.
"""

from typing import Final

from ngramd.shm.client.governor import costs
from ngramd.shm.client.governor.choice import asking_ns, misses_graph, plain_tokens
from ngramd.shm.client.governor.state import Governor, Speedup
from ngramd.shm.client.state import SLOT_MASK, Owner, Request, Row, Step
from ngramd.shm.limits import OFF, SHADOW
from ngramd.shm.native.atomics import add
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import struct_at
from ngramd.shm.wire.layout import NamedCounters

_PAUSE_FACTOR: Final = 3  # A step that takes this many times its usual time has been paused.
_AVERAGED_RUNS: Final = 64


@kernel
def estimate_step(owner: Owner, step: Step, time_ns: float) -> None:
    """Count the engine's step that has just ended, whose time without the wait is `time_ns`."""
    governor, speedup, shape = owner.governor, owner.governor.speedup, step.shape
    tokens, is_shadow = shape.batch + shape.head_positions, owner.switch.mode == SHADOW
    if not costs.has_timed_plain_step(governor.costs, tokens):
        return
    prefill = float(shape.prefill_tokens * governor.abilities.mixes_prefills)
    plain_miss = _miss(governor, misses_graph(governor, shape.batch, governor.head_len))
    mixed_miss = _miss(governor, True) if prefill else plain_miss
    plain_ns = costs.mean_ns(governor.costs, tokens, 0.0, 0.0, plain_miss)
    _show_costs(owner, shape.batch, plain_ns)
    if owner.switch.mode == OFF:
        return
    unaided_ns = costs.mean_ns(governor.costs, tokens, 0.0, prefill, mixed_miss)
    if is_shadow:
        run_ns, other_ns = unaided_ns, _drafting_ns(governor, shape.batch, 0.0, plain_miss)
        added_ns = _drafting_ns(governor, shape.batch, prefill, mixed_miss) - unaided_ns
    else:
        missed, other_ns = 1.0 * shape.missed_graph, plain_ns
        run_ns = costs.mean_ns(governor.costs, tokens, float(shape.verified), prefill, missed)
        run_ns += (asking_ns(governor)[0] - governor.wait_ns) * (governor.asking_streak > 0)
        added_ns = unaided_ns - run_ns - speedup.waited_ns
    if shape.reports == 1 and prefill == shape.prefill_tokens and time_ns > _PAUSE_FACTOR * run_ns:
        time_ns = run_ns
    time_ns += speedup.waited_ns
    speedup.row_ns, speedup.other_row_ns = time_ns / step.batch, (time_ns + added_ns) / step.batch
    speedup.other_step_ns, speedup.is_counted = other_ns / shape.batch, True
    more_steps = _count_steps(owner, step, is_shadow)
    speedup.fixed_ns = costs.fixed_ns(governor.costs, tokens, plain_ns)
    speedup.steps_ns += (1 + more_steps) * other_ns
    _count_times(owner, time_ns, time_ns + added_ns + more_steps * other_ns)


@kernel
def end_batch(owner: Owner) -> None:
    """Correct the count once a batch has run out: its slowest request sets the number of steps."""
    speedup = owner.governor.speedup
    if speedup.mean_steps > 0 and owner.switch.mode != OFF:
        fixed_ns = min(speedup.fixed_ns, speedup.steps_ns / speedup.mean_steps)
        _count_times(owner, 0.0, (speedup.most_steps - speedup.mean_steps) * fixed_ns)
    _begin_batch(speedup)


@kernel
def _begin_batch(speedup: Speedup) -> None:
    speedup.arrivals += 1
    speedup.most_steps = speedup.mean_steps = speedup.steps_ns = 0


@kernel
def row_times(owner: Owner, row: Row) -> tuple[int, int]:
    """Return a row's share of the step's time with our drafts, and without them."""
    speedup = owner.governor.speedup
    if not speedup.is_counted:
        return 0, 0
    run_ns, other_ns = speedup.row_ns, speedup.other_row_ns + row.more_steps * speedup.other_step_ns
    is_shadow = owner.switch.mode == SHADOW
    return (int(other_ns), int(run_ns)) if is_shadow else (int(run_ns), int(other_ns))


@kernel
def _count_steps(owner: Owner, step: Step, is_shadow: bool) -> float:
    """Return how many more steps than this one its tokens would have taken in the other mode."""
    governor, speedup = owner.governor, owner.governor.speedup
    if governor.rows_seen < step.batch:  # A request has joined, so the batch is not running out.
        _begin_batch(speedup)
    total, head_rate = 0.0, speedup.head_rate or governor.head_len + 1
    for index in range(step.batch):
        row = step.rows[index]
        request = owner.requests[row.handle & SLOT_MASK]
        gained = -request.shadow.gained if is_shadow else row.accepted - row.head_alone
        request.shadow.gained, row.more_steps = 0, gained / head_rate
        total += row.more_steps / step.shape.batch
        _note_steps(speedup, request, 1 + row.more_steps)
        if governor.head_len and row.accepted > governor.head_len:  # The head's pace in such text.
            speedup.head_rate = head_rate + (1 + row.head_alone - head_rate) / _AVERAGED_RUNS
    speedup.mean_steps += 1 + total
    return total


@kernel
def _note_steps(speedup: Speedup, request: Request, steps: float) -> None:
    if request.arrivals != speedup.arrivals:
        request.arrivals, request.other_steps = speedup.arrivals, 0
    request.other_steps += steps
    speedup.most_steps = max(speedup.most_steps, request.other_steps)


@kernel
def _drafting_ns(governor: Governor, batch: int, prefill: float, plain_miss: float) -> float:
    """Return the mean time of a step, if it verified what the governor chooses in shadow mode."""
    traffic, tokens = governor.traffic, plain_tokens(governor, batch)
    share = max(traffic.drafting_share, 1e-3)
    missed = plain_miss if prefill else traffic.missed_share * governor.abilities.has_graphs
    verified = batch * traffic.verified / share
    time_ns = costs.mean_ns(governor.costs, tokens, verified, prefill, missed)
    plain_ns = costs.mean_ns(governor.costs, tokens, 0.0, prefill, plain_miss)
    # The governor would rest, and so not wait, for as long as it verifies nothing.
    return share * (time_ns + asking_ns(governor)[0]) + (1 - share) * plain_ns


@kernel
def _show_costs(owner: Owner, batch: int, plain_ns: float) -> None:
    governor, engine = owner.governor, struct_at(NamedCounters, owner.engine)
    length, tokens = max(governor.traffic.verified, 1.0), plain_tokens(governor, batch)
    missed = governor.traffic.missed_share * governor.abilities.has_graphs
    time_ns = costs.mean_ns(governor.costs, tokens, batch * length, 0.0, missed)
    engine.verify_cost = governor.speedup.verify_cost = max(time_ns / plain_ns - 1, 1e-6) / length
    engine.draft_len = governor.traffic.verified * (owner.switch.mode != OFF) + governor.head_len
    governor.speedup.draft_len = engine.draft_len


@kernel
def _miss(governor: Governor, missed: bool) -> float:
    return 1.0 if missed and governor.abilities.has_graphs else 0.0


@kernel
def _count_times(owner: Owner, run_ns: float, other_ns: float) -> None:
    engine, speedup = struct_at(NamedCounters, owner.engine), owner.governor.speedup
    with_ns, without_ns = (other_ns, run_ns) if owner.switch.mode == SHADOW else (run_ns, other_ns)
    add(engine, "with_ns", int(with_ns))
    add(engine, "without_ns", int(without_ns))
    speedup.with_ns, speedup.without_ns = speedup.with_ns + with_ns, speedup.without_ns + without_ns

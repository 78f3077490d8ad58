"""Count each step into the segment, under its engine's name and its rows' namespaces."""

from typing import Final

import numpy as np

from ngramd.shm.client.drafts import length_place
from ngramd.shm.client.state import SLOT_MASK, WAS_LATE, WAS_SHED, Owner, Request, Step
from ngramd.shm.namespaces import NAME_SIZE_WORD
from ngramd.shm.native.arithmetic import highest_bit
from ngramd.shm.native.atomics import add, load_acquire, replace, store_release
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import address_of, copy_bytes, read_at, struct_at, word_address, words
from ngramd.shm.native.structs import WORD_BYTES
from ngramd.shm.wire.latency import BUCKETS, BUCKETS_PER_DOUBLING, FIRST_POWER
from ngramd.shm.wire.layout import OTHERS, TALLIES_MAX, Seat, Tallies, Tally
from ngramd.shm.wire.records import namespace_start

_NAME_OFFSET: Final = (NAME_SIZE_WORD + 1) * WORD_BYTES


@kernel
def find_tally(tallies: Tallies, name: int) -> int:
    """For the address of a name's `namespace_words`. It claims one if there is none."""
    key = read_at(np.int64, name) | 1
    for number in range(OTHERS + 1, TALLIES_MAX):
        if tallies.keys[number].key == key:
            return number
    for number in range(OTHERS + 1, TALLIES_MAX):
        if tallies.keys[number].key == 0 and replace(tallies.keys[number], "key", 0, key):
            tally, size = tallies.items[number], read_at(np.int32, name + _NAME_OFFSET - WORD_BYTES)
            copy_bytes(address_of(tally.name), name + _NAME_OFFSET, size)
            store_release(tally, "name_size", size)
        if load_acquire(tallies.keys[number], "key") == key:
            return number
    return OTHERS


@kernel
def name_request(owner: Owner, request: Request) -> None:
    if request.shares:
        name = word_address(words(request.terms.span), namespace_start(request.terms))
        request.tally = find_tally(struct_at(Tallies, owner.namespaces), name)
        request.tally_key, owner.has_sharers = read_at(np.int64, name) | 1, True


@kernel
def latency_bucket(latency_ns: int) -> int:
    """The inverse of `bucket_limit_ns`."""
    latency_ns = max(latency_ns, 1 << FIRST_POWER)
    power = highest_bit(latency_ns)
    quarter = (latency_ns * BUCKETS_PER_DOUBLING >> power) - BUCKETS_PER_DOUBLING
    return min((power - FIRST_POWER) * BUCKETS_PER_DOUBLING + quarter, BUCKETS - 1)


@kernel
def count_step(owner: Owner, step: Step) -> None:
    """Into the segment, for `ngramd status` and the metrics."""
    seat, packed = struct_at(Seat, owner.seat), words(step.packed_drafts.span)
    hits = drafted_tokens = 0
    for row in range(step.batch):
        length = packed[length_place(row)]
        hits += length > 0
        drafted_tokens += length
    traffic = seat.traffic
    traffic.steps += 1
    traffic.accepted_tokens += owner.accepted_tokens
    if step.k:
        traffic.hits += hits
        traffic.misses += step.batch - hits - step.rows_missed - step.rows_shed
        traffic.timeouts += step.rows_missed + step.rows_shed
        traffic.hurried += step.rows_hurried
        traffic.shed += step.rows_shed
        traffic.drafted_tokens += drafted_tokens
    seat.latency_sum_ns += owner.spent_ns
    seat.latency_buckets[latency_bucket(owner.spent_ns)] += 1
    _tally_step(owner, step, drafted_tokens)


@kernel
def _tally_step(owner: Owner, step: Step, drafted_tokens: int) -> None:
    tally = struct_at(Tally, owner.engine)
    _add_step(tally, owner.spent_ns)
    late, shed = step.rows_missed * (step.k > 0), step.rows_shed
    _add_rows(tally, step.batch * (step.k > 0), drafted_tokens, owner.accepted_tokens, late, shed)
    if owner.has_sharers and step.batch:
        _tally_namespaces(owner, step)


@kernel
def _tally_namespaces(owner: Owner, step: Step) -> None:
    """A run of rows with one namespace is added at once."""
    tallies, packed = struct_at(Tallies, owner.namespaces), words(step.packed_drafts.span)
    owner.steps += 1
    current, rows, drafted, accepted, late, shed = -1, 0, 0, 0, 0, 0
    for index in range(step.batch + 1):
        row, number = step.rows[min(index, step.batch - 1)], -1
        request = owner.requests[row.handle & SLOT_MASK]
        if index < step.batch and request.shares:
            # Its tally is freed if it is forgotten, or long idle.
            is_own = tallies.keys[request.tally].key == request.tally_key
            number = request.tally if is_own else OTHERS
        if number != current:
            if current >= 0:
                _add_rows(tallies.items[current], rows, drafted, accepted, late, shed)
            if number >= 0 and owner.tallied_steps[number] != owner.steps:
                owner.tallied_steps[number] = owner.steps
                _add_step(tallies.items[number], owner.spent_ns)
            current, rows, drafted, accepted, late, shed = number, 0, 0, 0, 0, 0
        accepted += row.accepted
        if step.k and index < step.batch:
            rows, drafted = rows + 1, drafted + packed[length_place(index)]
            late, shed = late + (row.fate == WAS_LATE), shed + (row.fate == WAS_SHED)


@kernel
def _add_step(tally: Tally, waited_ns: int) -> None:
    add(tally, "steps", 1)
    add(tally, "waited_ns", waited_ns)


@kernel
def _add_rows(tally: Tally, rows: int, drafted: int, accepted: int, late: int, shed: int) -> None:
    add(tally, "rows", rows)
    if drafted or accepted:
        add(tally, "drafted_tokens", drafted)
        add(tally, "accepted_tokens", accepted)
    if late or shed:
        add(tally, "late", late)
        add(tally, "shed", shed)

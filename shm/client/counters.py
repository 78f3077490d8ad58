"""Count each step into the segment, under its engine's name and its rows' namespaces."""

from typing import Final

import numpy as np

from ngramd.shm.client.drafts import length_index
from ngramd.shm.client.state import SLOT_MASK, WAS_LATE, WAS_SHED, Owner, Request, Step
from ngramd.shm.namespaces import NAME_SIZE_WORD
from ngramd.shm.native.arithmetic import highest_bit
from ngramd.shm.native.atomics import add, load_acquire, replace, store_release
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import address_of, copy_bytes, read_at, struct_at, word_address, words
from ngramd.shm.native.structs import WORD_BYTES
from ngramd.shm.wire.latency import BUCKETS, BUCKETS_PER_DOUBLING, FIRST_POWER
from ngramd.shm.wire.layout import (
    NAMED_COUNTERS_MAX,
    OTHERS,
    ClientSlot,
    CounterTable,
    NamedCounters,
)
from ngramd.shm.wire.records import namespace_start

_NAME_OFFSET: Final = (NAME_SIZE_WORD + 1) * WORD_BYTES


@kernel
def find_counters(table: CounterTable, name: int) -> int:
    """For the address of a name's `namespace_words`. It claims one if there is none."""
    key = read_at(np.int64, name) | 1
    for number in range(OTHERS + 1, NAMED_COUNTERS_MAX):
        if table.keys[number].key == key:
            return number
    for number in range(OTHERS + 1, NAMED_COUNTERS_MAX):
        if table.keys[number].key == 0 and replace(table.keys[number], "key", 0, key):
            counters, size = (
                table.items[number],
                read_at(np.int32, name + _NAME_OFFSET - WORD_BYTES),
            )
            copy_bytes(address_of(counters.name), name + _NAME_OFFSET, size)
            store_release(counters, "name_size", size)
        if load_acquire(table.keys[number], "key") == key:
            return number
    return OTHERS


@kernel
def name_request(owner: Owner, request: Request) -> None:
    if request.shares:
        name = word_address(
            words(request.encoded_options.span), namespace_start(request.encoded_options)
        )
        request.counters = find_counters(struct_at(CounterTable, owner.namespaces), name)
        request.counters_key, owner.has_sharers = read_at(np.int64, name) | 1, True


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
    client_slot, packed = struct_at(ClientSlot, owner.client_slot), words(step.packed_drafts.span)
    hits = drafted_tokens = 0
    for row in range(step.batch):
        length = packed[length_index(row)]
        hits += length > 0
        drafted_tokens += length
    traffic = client_slot.traffic
    traffic.steps += 1
    traffic.accepted_tokens += owner.accepted_tokens
    if step.k:
        traffic.hits += hits
        traffic.misses += step.batch - hits - step.rows_missed - step.rows_shed
        traffic.timeouts += step.rows_missed + step.rows_shed
        traffic.hurried += step.rows_hurried
        traffic.shed += step.rows_shed
        traffic.drafted_tokens += drafted_tokens
    client_slot.latency_sum_ns += owner.spent_ns
    client_slot.latency_buckets[latency_bucket(owner.spent_ns)] += 1
    _count_by_name(owner, step, drafted_tokens)


@kernel
def _count_by_name(owner: Owner, step: Step, drafted_tokens: int) -> None:
    counters = struct_at(NamedCounters, owner.engine)
    _add_step(counters, owner.spent_ns)
    late, shed = step.rows_missed * (step.k > 0), step.rows_shed
    _add_rows(
        counters, step.batch * (step.k > 0), drafted_tokens, owner.accepted_tokens, late, shed
    )
    if owner.has_sharers and step.batch:
        _count_by_namespace(owner, step)


@kernel
def _count_by_namespace(owner: Owner, step: Step) -> None:
    """A run of rows with one namespace is added at once."""
    table, packed = struct_at(CounterTable, owner.namespaces), words(step.packed_drafts.span)
    owner.steps += 1
    current, rows, drafted, accepted, late, shed = -1, 0, 0, 0, 0, 0
    for index in range(step.batch + 1):
        row, number = step.rows[min(index, step.batch - 1)], -1
        request = owner.requests[row.handle & SLOT_MASK]
        if index < step.batch and request.shares:
            # Its tally is freed if it is forgotten, or long idle.
            is_own = table.keys[request.counters].key == request.counters_key
            number = request.counters if is_own else OTHERS
        if number != current:
            if current >= 0:
                _add_rows(table.items[current], rows, drafted, accepted, late, shed)
            if number >= 0 and owner.counted_steps[number] != owner.steps:
                owner.counted_steps[number] = owner.steps
                _add_step(table.items[number], owner.spent_ns)
            current, rows, drafted, accepted, late, shed = number, 0, 0, 0, 0, 0
        accepted += row.accepted
        if step.k and index < step.batch:
            rows, drafted = rows + 1, drafted + packed[length_index(index)]
            late, shed = late + (row.fate == WAS_LATE), shed + (row.fate == WAS_SHED)


@kernel
def _add_step(counters: NamedCounters, waited_ns: int) -> None:
    add(counters, "steps", 1)
    add(counters, "waited_ns", waited_ns)


@kernel
def _add_rows(
    counters: NamedCounters, rows: int, drafted: int, accepted: int, late: int, shed: int
) -> None:
    add(counters, "rows", rows)
    if drafted or accepted:
        add(counters, "drafted_tokens", drafted)
        add(counters, "accepted_tokens", accepted)
    if late or shed:
        add(counters, "late", late)
        add(counters, "shed", shed)

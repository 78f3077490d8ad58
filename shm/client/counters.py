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
from ngramd.shm.wire import layout
from ngramd.shm.wire.latency import BUCKETS, BUCKETS_PER_DOUBLING, FIRST_POWER
from ngramd.shm.wire.layout import OTHERS, ClientSlot, CounterTable, NamedCounters
from ngramd.shm.wire.records import namespace_start

_NAME_OFFSET: Final = (NAME_SIZE_WORD + 1) * WORD_BYTES


@kernel
def find_counters(table: CounterTable, name: int) -> int:
    """Find or claim the counters for the `namespace_words` at `name`, and return their index."""
    key = read_at(np.int64, name) | 1
    for number in range(OTHERS + 1, layout.NAMED_COUNTERS_MAX):
        if table.keys[number].key == key:
            return number
    for number in range(OTHERS + 1, layout.NAMED_COUNTERS_MAX):
        if table.keys[number].key == 0 and replace(table.keys[number], "key", 0, key):
            counters = table.items[number]
            size = read_at(np.int32, name + _NAME_OFFSET - WORD_BYTES)
            copy_bytes(address_of(counters.name), name + _NAME_OFFSET, size)
            store_release(counters, "name_size", size)
        if load_acquire(table.keys[number], "key") == key:
            return number
    return OTHERS


@kernel
def find_request_counters(owner: Owner, request: Request) -> None:
    """Look up the counters of the request's namespace, if it has one."""
    if request.shares:
        options = request.encoded_options
        name = word_address(words(options.span), namespace_start(options))
        request.counters = find_counters(struct_at(CounterTable, owner.namespaces), name)
        request.counters_key, owner.has_sharers = read_at(np.int64, name) | 1, True


@kernel
def latency_bucket(latency_ns: int) -> int:
    """Return a latency's bucket. This is the inverse of `latency.bucket_limit_ns`."""
    latency_ns = max(latency_ns, 1 << FIRST_POWER)
    power = highest_bit(latency_ns)
    quarter = (latency_ns * BUCKETS_PER_DOUBLING >> power) - BUCKETS_PER_DOUBLING
    return min((power - FIRST_POWER) * BUCKETS_PER_DOUBLING + quarter, BUCKETS - 1)


@kernel
def count_step(owner: Owner, step: Step) -> None:
    """Add a step that has ended to the counters that `ngramd status` and the metrics read."""
    client_slot, packed = struct_at(ClientSlot, owner.client_slot), words(step.packed_drafts.span)
    hits = drafted_tokens = by_head = 0
    for row in range(step.batch):
        hits += packed[length_index(row)] > 0
        drafted_tokens += _count_drafted(owner, step, row)
        by_head += step.rows[row].head_accepted
    traffic = client_slot.traffic
    traffic.steps += 1
    traffic.drafted_tokens += drafted_tokens
    traffic.accepted_tokens += owner.accepted_tokens
    if step.k:
        traffic.hits += hits
        traffic.misses += step.batch - hits - step.rows_missed - step.rows_shed
        traffic.timeouts += step.rows_missed + step.rows_shed
        traffic.hurried += step.rows_hurried
        traffic.shed += step.rows_shed
    client_slot.latency_sum_ns += owner.spent_ns
    client_slot.latency_buckets[latency_bucket(owner.spent_ns)] += 1
    engine = struct_at(NamedCounters, owner.engine)
    _add_step(engine, owner.spent_ns)
    rows, late = step.batch * (step.k > 0), step.rows_missed * (step.k > 0)
    _add_rows(engine, rows, drafted_tokens, owner.accepted_tokens, by_head, late, step.rows_shed)
    if owner.has_sharers and step.batch:
        _count_by_namespace(owner, step)


@kernel
def _count_drafted(owner: Owner, step: Step, row: int) -> int:
    """Count a row's drafted tokens. Those that a scheduler cuts are known only a step later."""
    if owner.governor.abilities.has_scheduler or owner.has_head:
        return step.rows[row].verified
    return int(words(step.packed_drafts.span)[length_index(row)])


@kernel
def _count_by_namespace(owner: Owner, step: Step) -> None:
    """Count the rows by namespace, with one atomic update for each run of the same one."""
    table = struct_at(CounterTable, owner.namespaces)
    current, rows, drafted, accepted, by_head, late, shed = -1, 0, 0, 0, 0, 0, 0
    for index in range(step.batch + 1):
        row, number = step.rows[min(index, step.batch - 1)], -1
        request = owner.requests[row.handle & SLOT_MASK]
        if index < step.batch and request.shares:
            # The daemon frees the counters of a namespace that is forgotten or long idle.
            is_own = table.keys[request.counters].key == request.counters_key
            number = request.counters if is_own else OTHERS
        if number != current:
            if current >= 0:
                _add_rows(table.items[current], rows, drafted, accepted, by_head, late, shed)
            if number >= 0 and owner.counted_steps[number] != step.number:
                owner.counted_steps[number] = step.number
                _add_step(table.items[number], owner.spent_ns)
            current, rows, drafted, accepted, by_head, late, shed = number, 0, 0, 0, 0, 0, 0
        accepted, by_head = accepted + row.accepted, by_head + row.head_accepted
        drafted += _count_drafted(owner, step, index) if index < step.batch else 0
        if step.k and index < step.batch:
            rows += 1
            late, shed = late + (row.drop_reason == WAS_LATE), shed + (row.drop_reason == WAS_SHED)


@kernel
def _add_step(counters: NamedCounters, waited_ns: int) -> None:
    add(counters, "steps", 1)
    add(counters, "waited_ns", waited_ns)


@kernel
def _add_rows(
    counters: NamedCounters,
    rows: int,
    drafted: int,
    accepted: int,
    by_head: int,
    late: int,
    shed: int,
) -> None:
    add(counters, "rows", rows)
    if drafted or accepted:
        add(counters, "drafted_tokens", drafted)
        add(counters, "accepted_tokens", accepted)
    if by_head:
        add(counters, "head_accepted_tokens", by_head)
    if late or shed:
        add(counters, "late", late)
        add(counters, "shed", shed)

"""Count each step into the segment, under its engine's name and its rows' namespaces."""

from typing import Final

import numpy as np

from ngramd.shm.client.drafts import length_index
from ngramd.shm.client.governor.speedup import row_times
from ngramd.shm.client.state import SLOT_MASK, WAS_LATE, WAS_SHED, Owner, Request, Step, Sums
from ngramd.shm.limits import ON
from ngramd.shm.namespaces import NAME_SIZE_WORD
from ngramd.shm.native.arithmetic import highest_bit
from ngramd.shm.native.atomics import add, load_acquire, replace, store_release
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import (
    address_of,
    clear_struct,
    copy_bytes,
    read_at,
    struct_at,
    word_address,
    words,
)
from ngramd.shm.native.structs import WORD_BYTES
from ngramd.shm.wire import layout
from ngramd.shm.wire.latency import BUCKETS, BUCKETS_PER_DOUBLING, FIRST_POWER
from ngramd.shm.wire.layout import OTHERS, ClientSlot, CounterTable, NamedCounters
from ngramd.shm.wire.records import namespace_start

_NAME_OFFSET: Final = (NAME_SIZE_WORD + 1) * WORD_BYTES


@kernel
def name_key(name: int) -> int:
    """Return the key of the `namespace_words` at `name`, which is never 0."""
    return int(read_at(np.int64, name) | 1)


@kernel
def find_counters(table: CounterTable, name: int) -> int:
    """Find or claim the counters for the `namespace_words` at `name`, and return their index."""
    key = name_key(name)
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
        request.counters_key, owner.has_sharers = name_key(name), True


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
    sums, hits, is_wanted = owner.sums, 0, _wants_drafts(owner, step)
    for row in range(step.batch):
        hits += packed[length_index(row)] > 0
        sums.drafted_tokens += _count_drafted(owner, step, row)
        sums.head_accepted_tokens += step.rows[row].head_accepted
    traffic = client_slot.traffic
    traffic.steps += 1
    traffic.drafted_tokens += sums.drafted_tokens
    traffic.accepted_tokens += owner.accepted_tokens
    if is_wanted:
        traffic.hits += hits
        traffic.misses += step.batch - hits - step.rows_missed - step.rows_shed
        traffic.timeouts += step.rows_missed + step.rows_shed
        traffic.hurried += step.rows_hurried
        traffic.shed += step.rows_shed
    client_slot.latency_sum_ns += owner.spent_ns
    client_slot.latency_buckets[latency_bucket(owner.spent_ns)] += 1
    engine = struct_at(NamedCounters, owner.engine)
    _add_step(engine, owner.spent_ns)
    sums.rows, sums.late = step.batch * is_wanted, step.rows_missed * is_wanted
    sums.accepted_tokens, sums.shed = owner.accepted_tokens, step.rows_shed
    _add_sums(engine, sums)
    if owner.has_sharers:
        _count_by_namespace(owner, step)


@kernel
def count_shadow_tokens(owner: Owner, request: Request, count: int) -> None:
    add(struct_at(NamedCounters, owner.engine), "shadow_accepted_tokens", count)
    if request.shares:
        table = struct_at(CounterTable, owner.namespaces)
        add(table.items[_find_namespace(table, request)], "shadow_accepted_tokens", count)


@kernel
def _wants_drafts(owner: Owner, step: Step) -> bool:
    return step.k > 0 and owner.switch.mode == ON


@kernel
def _count_drafted(owner: Owner, step: Step, row: int) -> int:
    """Count a row's drafted tokens. Those that a scheduler cuts are known only a step later."""
    if owner.governor.abilities.has_scheduler or owner.has_head:
        return step.rows[row].verified
    return int(words(step.packed_drafts.span)[length_index(row)])


@kernel
def _find_namespace(table: CounterTable, request: Request) -> int:
    """The daemon frees the counters of a namespace that is forgotten or long idle."""
    is_own = table.keys[request.counters].key == request.counters_key
    return request.counters if is_own else OTHERS


@kernel
def _count_by_namespace(owner: Owner, step: Step) -> None:
    """Count the rows by namespace, with one atomic update for each run of the same one."""
    table, sums, current = struct_at(CounterTable, owner.namespaces), owner.sums, -1
    for index in range(step.batch):
        row = step.rows[index]
        request = owner.requests[row.handle & SLOT_MASK]
        if not request.shares:
            continue
        number = _find_namespace(table, request)
        if number != current and current >= 0:
            _add_sums(table.items[current], sums)
        if owner.counted_steps[number] != step.number:
            owner.counted_steps[number] = step.number
            _add_step(table.items[number], owner.spent_ns)
        current = number
        sums.drafted_tokens += _count_drafted(owner, step, index)
        sums.accepted_tokens += row.accepted
        sums.head_accepted_tokens += row.head_accepted
        with_ns, without_ns = row_times(owner, row)
        sums.with_ns, sums.without_ns = sums.with_ns + with_ns, sums.without_ns + without_ns
        if _wants_drafts(owner, step):
            sums.rows += 1
            sums.late += row.drop_reason == WAS_LATE
            sums.shed += row.drop_reason == WAS_SHED
    if current >= 0:
        _add_sums(table.items[current], sums)


@kernel
def _add_step(counters: NamedCounters, waited_ns: int) -> None:
    add(counters, "steps", 1)
    add(counters, "waited_ns", waited_ns)


@kernel
def _add_sums(counters: NamedCounters, sums: Sums) -> None:
    """Add the sums, and zero them for their next use."""
    add(counters, "rows", sums.rows)
    if sums.drafted_tokens or sums.accepted_tokens:
        add(counters, "drafted_tokens", sums.drafted_tokens)
        add(counters, "accepted_tokens", sums.accepted_tokens)
    if sums.head_accepted_tokens:
        add(counters, "head_accepted_tokens", sums.head_accepted_tokens)
    if sums.late or sums.shed:
        add(counters, "late", sums.late)
        add(counters, "shed", sums.shed)
    if sums.with_ns or sums.without_ns:
        add(counters, "with_ns", sums.with_ns)
        add(counters, "without_ns", sums.without_ns)
    clear_struct(sums)

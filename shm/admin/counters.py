"""Read and free the counts that clients keep for each engine's name and each namespace."""

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any, TypeVar, cast

from ngramd.shm.admin.switches import Switch
from ngramd.shm.limits import MODES
from ngramd.shm.wire.layout import OTHERS, CounterTable, NamedCounters

ResultT = TypeVar("ResultT")


@dataclass(frozen=True)
class Usage:
    """The counters of one engine or one namespace."""

    steps: int
    rows: int  # Rows that wanted a draft.
    drafted_tokens: int
    accepted_tokens: int
    late: int  # Rows whose draft missed the deadline.
    shed: int
    waited_s: float
    head_accepted_tokens: int  # The part of `accepted_tokens` that a draft head drafted.
    shadow_accepted_tokens: int
    # These estimate the time that its tokens take with our drafts, and without them.
    with_s: float
    without_s: float
    speedup: float | None  # The ratio of the two, over recent steps.


@dataclass(frozen=True)
class EngineUsage(Usage):
    mode: str
    max_draft_tokens: int | None
    draft_len: float | None
    verify_cost: float | None  # What one position in every row adds to a plain step, as a share.


def copy_fields(result_type: type[ResultT], source: object, **computed: Any) -> ResultT:
    """Build a dataclass, copying each field that is not in `computed` from `source`."""
    names = {field.name for field in fields(cast(Any, result_type))} - computed.keys()
    return result_type(**{name: getattr(source, name) for name in names}, **computed)


def name_of(counters: NamedCounters) -> str:
    return bytes(counters.name)[: max(counters.name_size, 0)].decode(errors="replace")


def read_counters(table: CounterTable) -> dict[str, Usage]:
    """Return the usage by name. Names that did not fit in the table share the empty name."""
    return {name_of(one): copy_fields(Usage, one, **_read_times(one)) for one in _used(table)}


def read_engines(table: CounterTable, switches: dict[str, Switch]) -> dict[str, EngineUsage]:
    engines = {}
    for one in _used(table):
        switch, computed = read_mode(one, switches), _read_times(one)
        if switch.mode == "off":
            computed["speedup"] = None
        computed["verify_cost"] = round(one.verify_cost, 6) if one.verify_cost else None
        computed["draft_len"] = round(one.draft_len, 2) if one.verify_cost else None
        engines[name_of(one)] = copy_fields(EngineUsage, one, **computed, **switch._asdict())
    return engines


def read_mode(engine: NamedCounters, switches: dict[str, Switch]) -> Switch:
    return switches.get(name_of(engine), Switch(MODES[engine.own_mode % len(MODES)]))


def age_speedup(counters: NamedCounters, kept_ns: int) -> None:
    """Scale the recent times down to `kept_ns`, so that their ratio follows the newest steps."""
    with_ns, without_ns = counters.with_ns, counters.without_ns
    if (recent_ns := with_ns - counters.past_with_ns) > kept_ns:
        kept_without_ns = (without_ns - counters.past_without_ns) * kept_ns // recent_ns
        counters.past_with_ns = with_ns - kept_ns
        counters.past_without_ns = without_ns - kept_without_ns


def _used(table: CounterTable) -> Iterator[NamedCounters]:
    numbered = enumerate(table.items)
    return (one for number, one in numbered if one.name_size or (number == OTHERS and one.steps))


def _read_times(one: NamedCounters) -> dict[str, Any]:
    with_ns, without_ns = one.with_ns - one.past_with_ns, one.without_ns - one.past_without_ns
    speedup = round(without_ns / with_ns, 3) if min(with_ns, without_ns) > 0 else None
    times = {
        f"{name}_s": getattr(one, f"{name}_ns") / 1e9 for name in ("waited", "with", "without")
    }
    return times | {"speedup": speedup}


def free_counters(table: CounterTable, is_unwanted: Callable[[str], bool]) -> None:
    for key, counters in zip(table.keys, table.items, strict=True):
        if counters.name_size and is_unwanted(name_of(counters)):
            ctypes.memset(ctypes.addressof(counters), 0, ctypes.sizeof(counters))
            key.key = 0  # This comes last, since a client may then claim the entry.

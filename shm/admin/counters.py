"""Read and free the counts that clients keep for each engine's name and each namespace."""

import ctypes
from collections.abc import Callable
from dataclasses import astuple, dataclass, fields
from typing import Any, TypeVar, cast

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
    head_accepted_tokens: int = 0  # The part of `accepted_tokens` that a draft head drafted.

    def since(self, before: "Usage | None") -> "Usage":
        """Return how much each field has grown since `before`."""
        if before is None:
            return self
        pairs = zip(astuple(self), astuple(before), strict=True)
        return Usage(*(max(now - then, 0) for now, then in pairs))


def copy_fields(result_type: type[ResultT], source: object, **computed: Any) -> ResultT:
    """Build a dataclass, copying each field that is not in `computed` from `source`."""
    names = {field.name for field in fields(cast(Any, result_type))} - computed.keys()
    return result_type(**{name: getattr(source, name) for name in names}, **computed)


def name_of(counters: NamedCounters) -> str:
    return bytes(counters.name)[: max(counters.name_size, 0)].decode(errors="replace")


def read_counters(table: CounterTable) -> dict[str, Usage]:
    """Return the usage by name. Names that did not fit in the table share the empty name."""
    return {
        name_of(one): copy_fields(Usage, one, waited_s=one.waited_ns / 1e9)
        for number, one in enumerate(table.items)
        if one.name_size or (number == OTHERS and one.steps)
    }


def free_counters(table: CounterTable, is_unwanted: Callable[[str], bool]) -> None:
    for key, counters in zip(table.keys, table.items, strict=True):
        if counters.name_size and is_unwanted(name_of(counters)):
            ctypes.memset(ctypes.addressof(counters), 0, ctypes.sizeof(counters))
            key.key = 0  # This comes last, since a client may then claim the entry.

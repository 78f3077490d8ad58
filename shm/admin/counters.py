"""Read and free the counts that clients keep for each engine's name and each namespace."""

import ctypes
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

from ngramd.shm.wire.layout import OTHERS, CounterTable, NamedCounters


@dataclass(frozen=True)
class Usage:
    steps: int
    rows: int  # That wanted a draft.
    drafted_tokens: int
    accepted_tokens: int
    late: int  # Rows.
    shed: int
    waited_s: float

    def since(self, before: "Usage | None") -> tuple[Any, ...]:
        pairs = zip(astuple(self), astuple(before) if before else [0] * 7, strict=True)
        return tuple(max(now - then, 0) for now, then in pairs)


def name_of(counters: NamedCounters) -> str:
    return bytes(counters.name)[: max(counters.name_size, 0)].decode(errors="replace")


def read_counters(table: CounterTable) -> dict[str, Usage]:
    """Those that found no room are under the empty name."""
    return {
        name_of(one): Usage(
            one.steps,
            one.rows,
            one.drafted_tokens,
            one.accepted_tokens,
            one.late,
            one.shed,
            one.waited_ns / 1e9,
        )
        for number, one in enumerate(table.items)
        if one.name_size or (number == OTHERS and one.steps)
    }


def free_counters(table: CounterTable, is_unwanted: Callable[[str], bool]) -> None:
    for key, counters in zip(table.keys, table.items, strict=True):
        if counters.name_size and is_unwanted(name_of(counters)):
            ctypes.memset(ctypes.addressof(counters), 0, ctypes.sizeof(counters))
            key.key = 0  # Last: now it may be claimed.

"""The interface of a fleet's log: a few topics to append to, read from a cursor, and trim."""

from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, Protocol, TypeAlias

FORGETS: Final = "forgets"  # This is never trimmed. Its first entry identifies the log.
PINS: Final = "pins"  # This is never trimmed either, as pins are kept until they are forgotten.
RESPONSES: Final = "responses"  # Whole responses, with one namespace per entry.
CHUNKS: Final = "pieces"  # The newest tokens of responses in flight. The stored name cannot change.

TIMEOUT_S: Final = 2.0

Cursor: TypeAlias = Any  # The back end's id for an entry. None stands before the first entry.


class LogError(Exception):
    """A round trip to the log failed. Its orders may have been carried out in part."""


class Entry(NamedTuple):
    cursor: Cursor
    data: bytes


@dataclass
class Orders:
    """One round trip's operations, which run in this order. Each tuple starts with its topic."""

    deletions: list[tuple[str, Cursor]] = field(default_factory=list)
    trims: list[tuple[str, Cursor]] = field(default_factory=list)  # The cursor's entry goes too.
    appends: list[tuple[str, bytes]] = field(default_factory=list)
    reads: list[tuple[str, Cursor, int]] = field(default_factory=list)  # A count after a cursor.


class Log(Protocol):
    def carry_out(self, orders: Orders) -> list[list[Entry]]:
        """Run the orders, connecting if need be. Return each read's page, or raise `LogError`."""

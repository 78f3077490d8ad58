"""What a fleet needs of its log: a few topics to append to, read from a cursor, and trim."""

from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, Protocol, TypeAlias

FORGETS: Final = "forgets"  # Never trimmed. Its first entry tells this log from an earlier one.
PINS: Final = "pins"  # Nor is this, as pins are kept until they are forgotten.
RESPONSES: Final = "responses"  # Whole ones, with one namespace to an entry.
CHUNKS: Final = "pieces"  # The newest tokens of responses in flight.

TIMEOUT_S: Final = 2.0

Cursor: TypeAlias = Any  # An entry's, which the back end chooses. None is before the first.


class LogError(Exception):
    """The orders may have been carried out in part."""


class Entry(NamedTuple):
    cursor: Cursor
    data: bytes


@dataclass
class Orders:
    """One round trip's, which are carried out in this order. Each starts with its topic."""

    deletions: list[tuple[str, Cursor]] = field(default_factory=list)
    trims: list[tuple[str, Cursor]] = field(default_factory=list)  # Up to and with that entry.
    appends: list[tuple[str, bytes]] = field(default_factory=list)
    reads: list[tuple[str, Cursor, int]] = field(default_factory=list)  # So many after that one.


class Log(Protocol):
    def carry_out(self, orders: Orders) -> list[list[Entry]]:
        """Return what each read found. It connects as needed, and raises `LogError`."""

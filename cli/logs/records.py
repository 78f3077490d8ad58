"""What every file format is read into, and the limit on it."""

from collections.abc import Iterable, Iterator
from typing import Any, Final, NamedTuple

RECORD_CHARS_MAX: Final = 64 << 20
TOO_LONG: Final = f"the record is longer than {RECORD_CHARS_MAX} characters"
TOO_DEEP: Final = "the record is nested too deeply"
UNDECODABLE: Final = "\ufdd0"  # No text has this. It stands for bytes of another encoding.


class Record(NamedTuple):
    place: str  # Such as "file:line".
    value: Any
    is_row_of_text: bool = False  # As in CSV, where a list can only be written as text.
    source: Any = None  # What --select made `value` from.


class BadRecord(NamedTuple):
    place: str
    cause: str


Records = Iterator[Record | BadRecord]


def whole_lines(pieces: Iterable[str]) -> Iterator[str]:
    """A line is cut soon after the limit."""
    parts, size = [], 0
    for piece in pieces:
        if size <= RECORD_CHARS_MAX:
            parts.append(piece)
            size += len(piece)
        if piece.endswith(("\n", "\r")):
            yield "".join(parts)
            parts, size = [], 0
    if parts:
        yield "".join(parts)

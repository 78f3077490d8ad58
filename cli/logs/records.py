"""The records that every file format is read into."""

from collections.abc import Iterator
from typing import Any, Final, NamedTuple

RECORD_CHARS_MAX: Final = 64 << 20
UNDECODABLE: Final = "\ufdd0"  # This noncharacter stands for bytes that could not be decoded.


class Record(NamedTuple):
    location: str  # Errors quote it, as in "file:line".
    value: Any
    is_row_of_text: bool = False  # It comes from CSV, where a list can only be written as text.
    source: Any = None  # What --select made `value` from.


class BadRecord(NamedTuple):
    location: str
    cause: str


Records = Iterator[Record | BadRecord]

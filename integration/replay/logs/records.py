"""What every file format is read into, and the limits on it."""

import codecs
from typing import Any, Final, NamedTuple

RECORD_CHARS_MAX: Final = 64 << 20
DEPTH_MAX: Final = 100

# Undecodable bytes become half a surrogate pair, so that an error can name their line.
MARK_UNDECODABLE: Final = "ngramd-mark"
_MARK: Final = "\udcff"
codecs.register_error(MARK_UNDECODABLE, lambda error: (_MARK, error.end))


class Record(NamedTuple):
    place: str  # Such as "file:line".
    value: Any
    is_row_of_text: bool = False  # As in CSV, where a list can only be written as text.


class BadRecord(NamedTuple):
    place: str
    cause: str


def check_text(text: str, what: str) -> None:
    """`text` is a record as it stands in the file, and `what` is "line", "row" or "record"."""
    if len(text) > RECORD_CHARS_MAX:
        raise ValueError(too_long(what))
    if (column := text.find(_MARK) + 1) > 0:
        raise ValueError(
            f"character {column} of the {what} is not UTF-8 text; name the file's --encoding"
        )


def too_long(what: str) -> str:
    return f"the {what} is longer than {RECORD_CHARS_MAX} characters"

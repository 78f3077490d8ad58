"""Read JSON one record at a time: JSON Lines, an array, or objects that span lines."""

import json
import re
from collections.abc import Iterator
from typing import Final, TextIO

from ngramd.integration.replay.errors import ReplayError
from ngramd.integration.replay.logs.json_text import decode_value, parse_json
from ngramd.integration.replay.logs.records import (
    RECORD_CHARS_MAX,
    BadRecord,
    Record,
    check_text,
    too_long,
)

_CHUNK_CHARS: Final = 1 << 16
_CUT_WORD_CHARS_MAX: Final = 12  # A chunk may end inside a word, such as an escaped emoji.
_GAP: Final = re.compile(r"[\s,\ufeff]*")


def read_json(text: TextIO, head: str, name: str) -> Iterator[Record | BadRecord]:
    """`head` is how the text starts."""
    return iter(_Values(text, name)) if _spans_lines(head.lstrip()) else _read_lines(text, name)


def _spans_lines(head: str) -> bool:
    first_line = re.split(r"[\r\n]", head, maxsplit=1)[0]
    try:
        return decode_value(head, 0)[1] > len(first_line)
    except ValueError:  # Either the first value is long, or it is bad.
        return first_line.startswith("[") or first_line.strip() == "{"


def _read_lines(text: TextIO, name: str) -> Iterator[Record | BadRecord]:
    lines = iter(lambda: text.readline(RECORD_CHARS_MAX + 1), "")
    for number, line in enumerate(lines, start=1):
        try:
            check_text(line, "line")
            # Joined files bring their own byte-order marks.
            if (content := line.removeprefix("\ufeff")).strip():
                yield Record(f"{name}:{number}", parse_json(content))
        except ValueError as error:
            yield BadRecord(f"{name}:{number}", str(error))
            while line and not line.endswith("\n"):
                line = text.readline(_CHUNK_CHARS)


def _checked(record: Record, source: str) -> Record | BadRecord:
    try:
        check_text(source, "record")
    except ValueError as error:
        return BadRecord(record.place, str(error))
    return record


class _CutShortError(Exception):
    pass


class _Values:
    """The values in a text, with those of an outermost array one by one."""

    def __init__(self, text: TextIO, name: str) -> None:
        self._text = text
        self._name = name
        self._buffer = ""
        self._position = 0
        self._line = 1
        self._indent: str | None = ""  # None if more than space precedes the position on its line.

    def __iter__(self) -> Iterator[Record | BadRecord]:
        is_in_array = False
        number = 0
        while char := self._pass_gap():
            if char == ("]" if is_in_array else "["):
                is_in_array = not is_in_array
                self._advance(self._position + 1)
                continue
            number += 1
            place = f"{self._name}:{self._line}: record {number}"
            try:
                value, source = self._take_value()
            except _CutShortError:
                yield BadRecord(place, "the file ends inside the record")
                return
            except ValueError as error:
                yield BadRecord(place, str(error))
                if not self._find_next_record(place, error):
                    return
            else:
                yield _checked(Record(place, value), source)
        if is_in_array:
            yield BadRecord(f"{self._name}:{self._line}", "the file ends inside its array")

    def _take_value(self) -> tuple[object, str]:
        while True:
            try:
                value, end = decode_value(self._buffer, self._position)
            except json.JSONDecodeError as error:
                is_at_end = error.pos >= len(self._buffer) - _CUT_WORD_CHARS_MAX
                if not is_at_end and not error.msg.startswith("Unterminated string"):
                    line = self._line + self._buffer.count("\n", self._position, error.pos)
                    raise ValueError(f"not JSON ({error.msg}, line {line})") from None
                pending = self._buffer[self._position :]
                if len(pending) > RECORD_CHARS_MAX:
                    raise ValueError(too_long("record")) from None
                if not self._read_more(min(len(pending), RECORD_CHARS_MAX - len(pending))):
                    raise _CutShortError from None
            else:
                source = self._buffer[self._position : end]
                self._advance(end)
                return value, source

    def _find_next_record(self, place: str, fault: ValueError) -> bool:
        """After broken JSON, the next record is known only by starting a line in the same way."""
        if self._indent is None:
            raise ReplayError(f"{place}: {fault}; the records after it cannot be told apart")
        start = f"\n{self._indent}{{"
        while (found := self._buffer.find(start, self._position)) < 0:
            self._advance(max(self._position, len(self._buffer) - len(start)))
            if not self._read_more():
                return False
        self._advance(found)
        return True

    def _pass_gap(self) -> str:
        """Return the next character that matters, or "" at the end."""
        while True:
            gap = _GAP.match(self._buffer, self._position)
            assert gap is not None
            self._advance(gap.end())
            if gap.end() < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def _advance(self, position: int) -> None:
        passed = self._buffer[self._position : position]
        self._position = position
        self._line += passed.count("\n")
        _, newline, rest = passed.rpartition("\n")
        before = "" if newline else self._indent
        is_indent = before is not None and not rest.strip() and len(before) < _CHUNK_CHARS
        self._indent = f"{before}{rest}" if is_indent else None

    def _read_more(self, chars: int = 0) -> bool:
        chunk = self._text.read(max(chars, _CHUNK_CHARS))
        self._buffer = self._buffer[self._position :] + chunk
        self._position = 0
        return bool(chunk)

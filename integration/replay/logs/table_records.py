"""Read CSV, with any of the usual separators."""

import collections
import contextlib
import csv
import io
import itertools
from collections.abc import Callable, Iterator
from typing import Final, NamedTuple, TextIO

from ngramd.integration.replay.errors import ReplayError
from ngramd.integration.replay.logs.fields import plain_name
from ngramd.integration.replay.logs.records import (
    RECORD_CHARS_MAX,
    BadRecord,
    Record,
    check_text,
    too_long,
)

SEPARATORS: Final = ",\t;|"
HEADER_LINE_MAX: Final = 50


class Header(NamedTuple):
    line: int
    separator: str
    columns: list[str]


def find_header(head: str, is_header: Callable[[list[str]], bool]) -> Header | None:
    """The first line that names the columns that a log needs. A title may stand above it."""
    lines = itertools.islice(io.StringIO(head, newline=None), HEADER_LINE_MAX)
    for number, line in enumerate(lines, start=1):
        readings = []
        for separator in SEPARATORS:
            with contextlib.suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                if is_header(cells):
                    readings.append(Header(number, separator, cells))
        if readings:
            return max(readings, key=lambda header: len(header.columns))
    return None


def read_table(text: TextIO, header: Header, name: str) -> Iterator[Record | BadRecord]:
    """`text` must leave line ends as they are."""
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_CHARS_MAX))
    lines = _Lines(text)
    for _ in range(header.line):
        lines.start_row()
        header_line = next(lines)
    # "a, b" in the header shows that such a space is no part of a cell.
    is_spaced = header_line.count(f"{header.separator} ") == len(header.columns) - 1 > 0
    rows = csv.reader(lines, delimiter=header.separator, skipinitialspace=is_spaced, strict=True)
    names = [plain_name(column) for column in header.columns]
    while True:
        place = f"{name}:{lines.start_row()}"
        try:
            cells = _next_row(rows, lines, header)
            if cells is None:
                return
            check_text("".join(lines.of_row), "row")
            if any(map(str.strip, cells)) and not _repeats(names, cells):
                yield Record(place, _name_cells(cells, header), is_row_of_text=True)
        except ValueError as error:
            yield BadRecord(place, str(error))
            if lines.is_overlong:
                raise ReplayError(
                    f"{place}: {error}; the rows after it cannot be told apart"
                ) from None


def _next_row(rows: Iterator[list[str]], lines: "_Lines", header: Header) -> list[str] | None:
    try:
        cells = next(rows, None)
    except csv.Error as error:
        # Many programs write TSV with no quoting, so a quote at a cell's start is only text.
        cells = lines.of_row[0].rstrip("\r\n").split("\t")
        if header.separator != "\t" or len(cells) != len(header.columns):
            extent = f"the row's {len(lines.of_row)} line(s)"
            raise ValueError(
                f"a quote is not closed, or not doubled, in {extent} ({error})"
            ) from None
        lines.keep_only_first()
    return cells and [lines.restore_line_ends(cell) for cell in cells]


def _repeats(names: list[str], cells: list[str]) -> bool:
    """Joined files bring their own headers."""
    return all(
        len(cell) < 2 * len(name) + 8 and plain_name(cell.strip('\ufeff"')) == name
        for name, cell in zip(names, cells, strict=False)
    )


def _name_cells(cells: list[str], header: Header) -> dict[str, str]:
    columns = header.columns
    is_short = any(map(str.strip, columns[len(cells) :]))
    if is_short or any(map(str.strip, cells[len(columns) :])):
        raise ValueError(f"the row has {len(cells)} cell(s), and the header has {len(columns)}")
    named: dict[str, str] = {}
    for column, cell in zip(columns, cells, strict=False):
        while column in named:  # Both are kept, so that a needed one is seen to be ambiguous.
            column += " "
        named[column] = cell
    return named


class _Lines:
    """The lines that `csv` reads, bounded for each row."""

    def __init__(self, text: TextIO) -> None:
        self._text = text
        self._given_back: collections.deque[str] = collections.deque()
        self._line_ends: set[str] = set()
        self._row_chars = 0
        self._row_line = 1
        self.of_row: list[str] = []

    @property
    def is_overlong(self) -> bool:
        return self._row_chars > RECORD_CHARS_MAX

    def start_row(self) -> int:
        """Return the row's first line number."""
        self._row_line += len(self.of_row)
        self.of_row = []
        self._row_chars = 0
        return self._row_line

    def keep_only_first(self) -> None:
        self._given_back.extendleft(reversed(self.of_row[1:]))
        del self.of_row[1:]

    def restore_line_ends(self, cell: str) -> str:
        """If all lines so far end alike, an editor made them so, and inside the cells too."""
        if len(self._line_ends) != 1:
            return cell
        return cell.replace(next(iter(self._line_ends)), "\n")

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        room = RECORD_CHARS_MAX + 1 - self._row_chars
        line = self._given_back.popleft() if self._given_back else self._text.readline(room)
        if not line:
            raise StopIteration
        self._row_chars += len(line)
        if self.is_overlong:
            raise ValueError(too_long("row"))
        if line_end := line[len(line.rstrip("\r\n")) :]:
            self._line_ends.add(line_end)
        self.of_row.append(line)
        return line

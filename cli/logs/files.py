"""Open a log, detect its format from its content, and read its records one at a time."""

import codecs
import contextlib
import csv
import io
import itertools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Final, NamedTuple

from xopen import xopen

from ngramd.cli.logs.errors import ReplayError, import_extra
from ngramd.cli.logs.fields import FIELDS_HINT, FieldNames, plain_name
from ngramd.cli.logs.records import RECORD_CHARS_MAX, UNDECODABLE, BadRecord, Record, Records

_CHUNK_CHARS: Final = 1 << 16
_SAMPLE_CHUNKS: Final = 50
_TOO_LONG: Final = f"the record is longer than {RECORD_CHARS_MAX} characters"
_JSON_START: Final = re.compile(r"\s*(\{|\[\s*([\[\]{]|\Z)|\Z)")
_JSON_LINE: Final = re.compile(r'^[ \t]*(\{"|\[\s*["0-9])', re.MULTILINE)
_TIMESTAMP: Final = re.compile(r"\[\d{4}-\d\d-\d\d[^]\n]*\] ")  # A logger may put it before a line.
_UNREAD_FORMATS: Final = {
    b"PK\x03\x04": "a zip file or an Excel workbook: unpack it, or save it as CSV",
    b"version https://git-lfs": "a Git LFS pointer: get the file itself with `git lfs pull`",
}
# A bad byte must spoil only its record. "replace" would pass for the U+FFFD that models do write,
# and "surrogateescape" gives text that neither jq nor json_stream accepts.
codecs.register_error("ngramd", lambda error: (UNDECODABLE, error.end))


def display_name(path: Path) -> str:
    return "standard input" if path == Path("-") else str(path)


def read_records(path: Path, names: FieldNames, encoding: str | None) -> Records:
    name = display_name(path)
    try:
        # A descriptor has no file name, so xopen detects the compression from the content.
        with open(os.dup(0) if path == Path("-") else os.open(path, os.O_RDONLY), "rb") as file:
            stream: Any = xopen(file, "rb", threads=0)
            start = stream.peek(64)
            for magic, advice in _UNREAD_FORMATS.items():
                if start.startswith(magic):
                    raise ReplayError(f"{name} is {advice}")
            if start.startswith(b"PAR1"):
                yield from _read_parquet(stream, name, stream is file and file.seekable())
            else:
                encoding = encoding or json.detect_encoding(start)
                text = io.TextIOWrapper(stream, encoding, errors="ngramd", newline="")
                yield from _read_text(text, name, names)
    except ReplayError:
        raise
    except Exception as error:  # Each decompressor has errors of its own, and so has pyarrow.
        raise ReplayError(f"cannot read {name}: {error}") from error


def _read_text(text: io.TextIOWrapper, name: str, names: FieldNames) -> Records:
    damage = []

    def read_chunks() -> Iterator[str]:
        try:
            while chunk := text.readline(_CHUNK_CHARS):
                yield chunk.removeprefix("\ufeff")  # Each concatenated file may have a BOM.
        except EOFError:
            damage.append(BadRecord(name, "the compressed data is cut short"))

    rest = filter(None, read_chunks())
    sample = list(itertools.islice(rest, _SAMPLE_CHUNKS))
    chunks, start = itertools.chain(sample, rest), "".join(sample)
    if not _JSON_START.match(start) and (header := _find_header(sample, names)):
        yield from _read_table(chunks, header, name, text)
    elif _JSON_START.match(start) or _JSON_LINE.search(start):
        yield from _read_json(chunks, start, name)
    else:
        number, line = next(line for line in enumerate(sample, 1) if line[1].strip())
        raise ReplayError(
            f"{name}:{number}: not JSON, nor a table with {names.describe()}. It starts with "
            f"{line.strip()[:120]!r}. {FIELDS_HINT}"
        )
    yield from damage


def _read_parquet(stream: Any, name: str, is_seekable: bool) -> Records:
    parquet = import_extra("pyarrow.parquet", "parquet", f"{name} is Parquet, which")
    with tempfile.TemporaryFile() as copy:
        if not is_seekable:  # Parquet's index is at the end of the file.
            shutil.copyfileobj(stream, copy)
        # Without a buffer, a whole row group is read at once.
        table = parquet.ParquetFile(
            stream if is_seekable else copy, buffer_size=1 << 20, pre_buffer=False
        )
        batches = table.iter_batches(64, use_threads=False)
        rows = (batch.slice(index, 1) for batch in batches for index in range(len(batch)))
        for number, row in enumerate(rows, start=1):
            try:
                yield Record(f"{name}: row {number}", row.to_pylist()[0])
            except (OverflowError, ValueError) as error:
                yield BadRecord(f"{name}: row {number}", str(error))


def _read_json(chunks: Iterator[str], start: str, name: str) -> Records:
    """Read JSON Lines, unless the first line shows that values span lines."""
    first_line = start.lstrip().replace("\r", "\n").partition("\n")[0].rstrip()
    try:
        json.loads(first_line)
    except (ValueError, RecursionError):
        is_open = first_line.startswith("[") or first_line.endswith(("{", "[", ",", ":"))
        if is_open and not _TIMESTAMP.match(first_line):
            return _read_values(chunks, name)
    return _read_lines(chunks, name)


def _read_lines(chunks: Iterator[str], name: str) -> Records:
    for number, line in enumerate(_whole_lines(chunks), start=1):
        location = f"{name}:{number}"
        try:
            if len(line) > RECORD_CHARS_MAX:
                yield BadRecord(location, _TOO_LONG)
            elif line := line.strip():
                timestamp = _TIMESTAMP.match(line)
                yield Record(location, json.loads(line[timestamp.end() if timestamp else 0 :]))
        except json.JSONDecodeError as error:  # Its own text would always say "line 1".
            yield BadRecord(location, f"not JSON ({error.msg}: column {error.colno})")
        except (ValueError, RecursionError) as error:
            yield BadRecord(location, f"not JSON ({error})")


def _read_values(chunks: Iterator[str], name: str) -> Records:
    """Read an array, or objects that span lines, one record at a time."""
    json_stream = import_extra("json_stream", "logs", f"{name} is not JSON Lines, so it")
    number, size, is_at_end = 1, 0, False

    def fed() -> Iterator[str]:
        nonlocal size, is_at_end
        for chunk in chunks:
            size += len(chunk)
            yield chunk
            if size > RECORD_CHARS_MAX:
                return
        is_at_end = True

    def without_commas(file: object) -> Iterator[object]:  # An edited file may have stray ones.
        comma = json_stream.tokenizer.TokenType.OPERATOR, ","
        tokens = json_stream.select_tokenizer.default_tokenizer(file)
        return (token for token in tokens if token != comma)

    try:
        for value in json_stream.load_many(fed(), tokenizer=without_commas):
            for item in value if isinstance(value, json_stream.base.StreamingJSONList) else [value]:
                yield Record(f"{name}: record {number}", json_stream.to_standard_types(item))
                number, size = number + 1, 0
    except (ValueError, OSError, RecursionError) as error:
        location = f"{name}: record {number}"
        if not is_at_end:
            cause = _TOO_LONG if size > RECORD_CHARS_MAX else f"not JSON ({error})"
            raise ReplayError(
                f"{location}: {cause}; the records after it cannot be told apart"
            ) from None
        yield BadRecord(location, "the file ends too soon")


class _Header(NamedTuple):
    line: int
    separator: str
    is_spaced: bool  # Each separator is followed by a space, which is then no part of a cell.
    columns: list[str]


def _find_header(lines: list[str], names: FieldNames) -> _Header | None:
    """Find a table's header: the first line that names the columns that a log needs."""
    for number, line in enumerate(lines, start=1):
        readings = []
        for separator in ",\t;|":
            with contextlib.suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                is_spaced = line.count(f"{separator} ") == len(cells) - 1 > 0
                if names.are_among(cells):
                    readings.append(_Header(number, separator, is_spaced, cells))
        if readings:
            return max(readings, key=lambda header: len(header.columns))
    return None


def _read_table(chunks: Iterator[str], header: _Header, name: str, text: io.TextIOBase) -> Records:
    csv.field_size_limit(RECORD_CHARS_MAX)
    number, separator, is_spaced, columns = header
    lines: Iterator[str] = itertools.islice(_whole_lines(chunks), number, None)
    # Two columns of one name are both kept, so that a needed one is seen to be ambiguous.
    keys = [column + " " * columns[:index].count(column) for index, column in enumerate(columns)]
    names = list(map(plain_name, columns))
    while True:
        lines, row_lines = itertools.tee(lines)
        location = f"{name}:{number + 1}"
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
        try:
            cells = next(rows)
            number += rows.line_num
        except StopIteration:
            return
        except csv.Error as error:
            # Many programs write TSV with no quoting, so a quote at a cell's start is only text.
            cells = next(row_lines).rstrip("\r\n").split("\t")
            if separator != "\t" or len(cells) != len(columns):
                number += rows.line_num
                yield BadRecord(location, f"a quote is not closed, or not doubled ({error})")
                continue
            lines, number = row_lines, number + 1
        if isinstance(text.newlines, str):  # An editor converted every line end, even in cells.
            cells = [cell.replace(text.newlines, "\n") for cell in cells]
        # The header comes again where files were concatenated.
        is_header = [plain_name(cell[:200]) for cell in cells] == names
        if is_header or not any(map(str.strip, cells)):
            continue
        if any(map(str.strip, columns[len(cells) :] + cells[len(columns) :])):
            yield BadRecord(location, f"the row has {len(cells)} cell(s), not {len(columns)}")
        else:
            yield Record(location, dict(zip(keys, cells, strict=False)), is_row_of_text=True)


def _whole_lines(chunks: Iterable[str]) -> Iterator[str]:
    """Join chunks into lines. A line that passes the size limit is cut soon after it."""
    parts, size = [], 0
    for chunk in chunks:
        if size <= RECORD_CHARS_MAX:
            parts.append(chunk)
            size += len(chunk)
        if chunk.endswith(("\n", "\r")):
            yield "".join(parts)
            parts, size = [], 0
    if parts:
        yield "".join(parts)

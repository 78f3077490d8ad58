"""Read CSV. Its header is the first line that names the columns that a log needs."""

import contextlib
import csv
import io
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ngramd.cli.logs import records
from ngramd.cli.logs.fields import FieldNames, plain_name


class Header(NamedTuple):
    line: int
    separator: str
    is_spaced: bool  # "a, b" shows that such a space is no part of a cell.
    columns: list[str]


def find_header(lines: list[str], names: FieldNames) -> Header | None:
    for number, line in enumerate(lines, start=1):
        readings = []
        for separator in ",\t;|":
            with contextlib.suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                is_spaced = line.count(f"{separator} ") == len(cells) - 1 > 0
                readings += [Header(number, separator, is_spaced, cells)] * names.are_among(cells)
        if readings:
            return max(readings, key=lambda header: len(header.columns))
    return None


def read_table(
    pieces: Iterator[str], header: Header, name: str, text: io.TextIOBase
) -> records.Records:
    csv.field_size_limit(records.RECORD_CHARS_MAX)
    number, separator, is_spaced, columns = header
    lines: Iterator[str] = itertools.islice(records.whole_lines(pieces), number, None)
    # Two columns of one name are both kept, so that a needed one is seen to be ambiguous.
    keys = [column + " " * columns[:place].count(column) for place, column in enumerate(columns)]
    names = list(map(plain_name, columns))
    while True:
        lines, row_lines = itertools.tee(lines)
        place = f"{name}:{number + 1}"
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
                yield records.BadRecord(place, f"a quote is not closed, or not doubled ({error})")
                continue
            lines, number = row_lines, number + 1
        if isinstance(text.newlines, str):  # An editor made all alike, and so in the cells too.
            cells = [cell.replace(text.newlines, "\n") for cell in cells]
        is_header = [plain_name(cell[:200]) for cell in cells] == names  # Of a joined file.
        if is_header or not any(map(str.strip, cells)):
            continue
        if any(map(str.strip, columns[len(cells) :] + cells[len(columns) :])):
            yield records.BadRecord(place, f"the row has {len(cells)} cell(s), not {len(columns)}")
        else:
            yield records.Record(place, dict(zip(keys, cells, strict=False)), is_row_of_text=True)

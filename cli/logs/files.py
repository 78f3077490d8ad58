"""Open a log, tell its format from its content, and read its records."""

import codecs
import io
import itertools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

from xopen import xopen

from ngramd.cli.logs.errors import ReplayError, import_extra
from ngramd.cli.logs.fields import FIELDS_HINT, FieldNames
from ngramd.cli.logs.json_records import read_json
from ngramd.cli.logs.records import UNDECODABLE, BadRecord, Record, Records
from ngramd.cli.logs.table_records import find_header, read_table

_PIECE_CHARS: Final = 1 << 16
_HEAD_PIECES: Final = 50
_JSON_START: Final = re.compile(r"\s*(\{|\[\s*([\[\]{]|\Z)|\Z)")
_JSON_LINE: Final = re.compile(r'^[ \t]*(\{"|\[\s*["0-9])', re.MULTILINE)
_UNREAD_FORMATS: Final = {
    b"PK\x03\x04": "a zip file or an Excel workbook: unpack it, or save it as CSV",
    b"version https://git-lfs": "a Git LFS pointer: get the file itself with `git lfs pull`",
}
codecs.register_error("ngramd", lambda error: (UNDECODABLE, error.end))


def display_name(path: Path) -> str:
    return "standard input" if path == Path("-") else str(path)


def read_records(path: Path, names: FieldNames, encoding: str | None) -> Records:
    name = display_name(path)
    try:
        # With no name to go by, xopen goes by the content.
        with open(os.dup(0) if path == Path("-") else os.open(path, os.O_RDONLY), "rb") as file:
            stream: Any = xopen(file, "rb", threads=0)
            start = stream.peek(64)
            for magic, advice in _UNREAD_FORMATS.items():
                if start.startswith(magic):
                    raise ReplayError(f"{name} is {advice}")
            if start.startswith(b"PAR1"):
                yield from _read_parquet(stream, name, stream is file and file.seekable())
            else:
                text = io.TextIOWrapper(
                    stream, encoding or json.detect_encoding(start), "ngramd", ""
                )
                yield from _read_text(text, name, names)
    except ReplayError:
        raise
    except Exception as error:  # Each decompressor has errors of its own, and so has pyarrow.
        raise ReplayError(f"cannot read {name}: {error}") from error


def _read_text(text: io.TextIOWrapper, name: str, names: FieldNames) -> Records:
    damage = []

    def read_pieces() -> Iterator[str]:
        try:
            while piece := text.readline(_PIECE_CHARS):
                yield piece.removeprefix("\ufeff")  # Joined files bring their own marks.
        except EOFError:
            damage.append(BadRecord(name, "the compressed data is cut short"))

    rest = filter(None, read_pieces())
    head = list(itertools.islice(rest, _HEAD_PIECES))
    pieces, start = itertools.chain(head, rest), "".join(head)
    if not _JSON_START.match(start) and (header := find_header(head, names)):
        yield from read_table(pieces, header, name, text)
    elif _JSON_START.match(start) or _JSON_LINE.search(start):
        yield from read_json(pieces, start, name)
    else:
        number, line = next(line for line in enumerate(head, 1) if line[1].strip())
        raise ReplayError(
            f"{name}:{number}: not JSON, nor a table with {names.describe()}. It starts with "
            f"{line.strip()[:120]!r}. {FIELDS_HINT}"
        )
    yield from damage


def _read_parquet(stream: Any, name: str, is_seekable: bool) -> Records:
    parquet = import_extra("pyarrow.parquet", "parquet", f"{name} is Parquet, which")
    with tempfile.TemporaryFile() as copy:
        if not is_seekable:  # Its index is at its end.
            shutil.copyfileobj(stream, copy)
        # Without a buffer, a whole row group is read at once.
        table = parquet.ParquetFile(
            stream if is_seekable else copy, buffer_size=1 << 20, pre_buffer=False
        )
        batches = table.iter_batches(64, use_threads=False)
        for number, row in enumerate(
            (one.slice(n, 1) for one in batches for n in range(len(one))), 1
        ):
            try:
                yield Record(f"{name}: row {number}", row.to_pylist()[0])
            except (OverflowError, ValueError) as error:
                yield BadRecord(f"{name}: row {number}", str(error))

"""Tell a file's format from its content, and read its records."""

import io
import json
import re
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from ngramd.integration.replay.errors import ReplayError
from ngramd.integration.replay.logs.fields import FIELDS_HINT, FieldNames
from ngramd.integration.replay.logs.json_records import read_json
from ngramd.integration.replay.logs.parquet_records import PARQUET_MAGIC, read_parquet
from ngramd.integration.replay.logs.records import MARK_UNDECODABLE, BadRecord, Record
from ngramd.integration.replay.logs.streams import DAMAGE_ERRORS, display_name, open_bytes
from ngramd.integration.replay.logs.table_records import find_header, read_table

_JSON_START: Final = re.compile(r"\{|\[\s*([\[\]{]|\Z)|\Z")
_JSON_LINE: Final = re.compile(r'^[ \t]*(\{"|\[\s*["0-9])', re.MULTILINE)
_UNREAD_FORMATS: Final = {
    b"PK\x03\x04": "a zip file or an Excel workbook: unpack it, or save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: pipe it in through `zstd -dc`",
    b"\xfd7zXZ": "compressed with xz: pipe it in through `xz -dc`",
    b"BZh9": "compressed with bzip2: pipe it in through `bzip2 -dc`",
    b"version https://git-lfs": "a Git LFS pointer: get the file itself with `git lfs pull`",
}


def read_records(
    path: Path, fields: FieldNames, encoding: str | None
) -> Iterator[Record | BadRecord]:
    name = display_name(path)
    try:
        with open_bytes(path) as (head, stream):
            for magic, advice in _UNREAD_FORMATS.items():
                if head.startswith(magic):
                    raise ReplayError(f"{name} is {advice}")
            if head.startswith(PARQUET_MAGIC):
                yield from read_parquet(stream, name)
            else:
                yield from _read_text(head, stream, name, fields, encoding)
    except DAMAGE_ERRORS as error:
        yield BadRecord(name, f"the gzip data is damaged or cut short ({error})")
    except (OSError, UnicodeError) as error:
        raise ReplayError(f"cannot read {name}: {error}") from error


def _read_text(
    head: bytes, stream: io.BufferedReader, name: str, fields: FieldNames, encoding: str | None
) -> Iterator[Record | BadRecord]:
    encoding = encoding or json.detect_encoding(head)
    start = head.decode(encoding, "replace").removeprefix("\ufeff")
    is_json = _JSON_START.match(start.lstrip())
    if not is_json and (header := find_header(start, fields.are_among)):
        with io.TextIOWrapper(stream, encoding, MARK_UNDECODABLE, newline="") as text:
            yield from read_table(text, header, name)
    elif is_json or _JSON_LINE.search(start):
        with io.TextIOWrapper(stream, encoding, MARK_UNDECODABLE) as text:
            yield from read_json(text, start, name)
    else:
        blank_lines = start.count("\n", 0, len(start) - len(start.lstrip()))
        quoting = reprlib.Repr()
        quoting.maxstring = 120
        raise ReplayError(
            f"{name}:{blank_lines + 1}: not JSON, nor a table with {fields.describe()}. It starts "
            f"with {quoting.repr(start.lstrip().splitlines()[0])}. {FIELDS_HINT}"
        )

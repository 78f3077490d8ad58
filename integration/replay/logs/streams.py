"""Open a file or standard input as bytes, and look ahead in it though it cannot seek."""

import contextlib
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

STANDARD_INPUT: Final = Path("-")
DAMAGE_ERRORS: Final = (EOFError, gzip.BadGzipFile, zlib.error)
HEAD_BYTES: Final = 1 << 20
_GZIP_MAGIC: Final = b"\x1f\x8b"


def display_name(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[tuple[bytes, io.BufferedReader]]:
    """Yield the first `HEAD_BYTES`, and a stream that starts with them. Both are gunzipped."""
    source = sys.stdin.fileno() if path == STANDARD_INPUT else path
    with open(source, "rb", closefd=path != STANDARD_INPUT) as file:
        head, stream = _look_ahead(file)
        if head.startswith(_GZIP_MAGIC):
            head, stream = _look_ahead(gzip.GzipFile(fileobj=stream))
        yield head, stream


def _look_ahead(source: io.BufferedIOBase) -> tuple[bytes, io.BufferedReader]:
    if isinstance(source, io.BufferedReader) and source.seekable():
        start = source.tell()
        head = source.read(HEAD_BYTES)
        source.seek(start)
        return head, source
    rewound = _Rewound(source)
    return rewound.head, io.BufferedReader(rewound)


class _Rewound(io.RawIOBase):
    def __init__(self, source: io.BufferedIOBase) -> None:
        self._source = source
        self._damage: Exception | None = None
        head = bytearray()
        try:
            while len(head) < HEAD_BYTES and (chunk := source.read1(HEAD_BYTES - len(head))):
                head += chunk
        except DAMAGE_ERRORS as error:  # Raised once the records before it have been read.
            self._damage = error
        self.head = bytes(head)
        self._unread = io.BytesIO(head)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._unread.readinto(buffer):
            return count
        if self._damage:
            raise self._damage
        return self._source.readinto1(buffer)

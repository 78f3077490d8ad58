"""The snapshot's file formats, which `docs/corpus.md` specifies. Both are streamed."""

import contextlib
import hashlib
import os
import secrets
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ngramd.daemon.corpus.store.batch import (
    END_FRAME,
    Batch,
    SnapshotError,
    check_lengths,
    identify,
    parse_namespaces,
    read_frame,
)
from ngramd.shm.limits import PADDING

MAGIC: Final = b"\x89ngramd\n"
FORMAT_VERSION: Final = 2
PARTIAL_EXTENSION: Final = ".partial"

_START: Final = struct.Struct("<8sI")  # Magic, version.
_SIZES_1: Final = struct.Struct("<IQQ")  # Format 1: bytes of names, responses, tokens.
_DIGEST_BYTES: Final = hashlib.sha256().digest_size
_CHUNK_BYTES: Final = 1 << 20


def encode(batches: Iterable[Batch]) -> Iterator[bytes]:
    digest = hashlib.sha256(start := _START.pack(MAGIC, FORMAT_VERSION))
    yield start
    for batch in batches:
        if len(batch.records):
            digest.update(frame := batch.frame())
            yield frame
    digest.update(END_FRAME)
    yield END_FRAME + digest.digest()


def decode(read: Callable[[int], bytes]) -> Iterator[Batch]:
    """Of the present format. A wrong checksum shows only after the last batch."""
    digest = hashlib.sha256()

    def read_and_digest(size: int) -> bytes:
        digest.update(data := read(size))
        return data

    if (version := _read_version(read_and_digest)) != FORMAT_VERSION:
        raise SnapshotError(
            f"it has format version {version}, and this release reads 1 to {FORMAT_VERSION}"
        )
    while batch := read_frame(read_and_digest):
        if batch.records["offset"].any():
            raise SnapshotError("it holds a response without its start")
        yield batch
    if read(_DIGEST_BYTES) != digest.digest():
        raise SnapshotError("its checksum is wrong")
    if read(1):
        raise SnapshotError("it goes on after its checksum")


class Snapshot(NamedTuple):
    """A file that has been checked, whole."""

    file: IO[bytes]
    is_dated: bool  # Format 1 has no times, so its responses get the file's.

    def batches(self) -> Iterator[Batch]:
        self.file.seek(0)
        if self.is_dated:
            return decode(self.file.read)
        saved_ms = max(os.fstat(self.file.fileno()).st_mtime_ns // 1_000_000, 1)
        return identify(_read_format_1(self.file), saved_ms)


@contextlib.contextmanager
def open_snapshot(path: Path) -> Iterator[Snapshot]:
    with path.open("rb") as file:
        snapshot = Snapshot(file, is_dated=_read_version(file.read) != 1)
        if snapshot.is_dated:
            for _ in snapshot.batches():
                pass
        else:
            _check_format_1(file)
        yield snapshot


def is_snapshot(path: Path) -> bool:
    if not path.is_file():  # A look into a pipe would use up its start.
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """Whatever goes wrong, `path` holds all of the new file or is as it was. The mode is 0600."""
    # The name is chosen before the file exists, so a signal cannot fall between its creation and
    # the `try` that removes it.
    partial = path.with_name(f".{path.name[:100]}.{secrets.token_hex(8)}{PARTIAL_EXTENSION}")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _read_version(read: Callable[[int], bytes]) -> int:
    start = read(_START.size)
    if len(start) < _START.size or not start.startswith(MAGIC):
        raise SnapshotError("it does not start as a snapshot does")
    return int(_START.unpack(start)[1])


def _check_format_1(file: IO[bytes]) -> None:
    sizes = _SIZES_1.unpack(file.read(_SIZES_1.size).ljust(_SIZES_1.size, b"\0"))
    body_bytes = _START.size + _SIZES_1.size + sizes[0] + 8 * sizes[1] + 4 * sizes[2]
    if (found := file.seek(0, os.SEEK_END)) != body_bytes + _DIGEST_BYTES:
        promised = body_bytes + _DIGEST_BYTES
        raise SnapshotError(f"it has {found} bytes, and its header promises {promised}")
    file.seek(0)
    digest = hashlib.sha256()
    for start in range(0, body_bytes, _CHUNK_BYTES):
        digest.update(file.read(min(_CHUNK_BYTES, body_bytes - start)))
    if digest.digest() != file.read():
        raise SnapshotError("its checksum is wrong")
    check_lengths(*_read_index_1(file), sizes[2])


def _read_index_1(file: IO[bytes]) -> tuple[list[str], NDArray[np.uint32], NDArray[np.uint32]]:
    file.seek(_START.size)
    names_bytes, responses, _ = _SIZES_1.unpack(file.read(_SIZES_1.size))
    namespaces = parse_namespaces(file.read(names_bytes))
    numbers, lengths = np.frombuffer(file.read(8 * responses), np.uint32).reshape(2, -1)
    return namespaces, numbers, lengths


def _read_format_1(file: IO[bytes]) -> Iterator[tuple[str, list[int], NDArray[np.int32]]]:
    """No engine gives a -1. A stray one is dropped, and ends the response that it is in."""
    namespaces, numbers, lengths = _read_index_1(file)
    for number, length in zip(numbers, lengths, strict=True):
        tokens, start = np.frombuffer(file.read(4 * int(length)), np.int32), 0
        for stop in (*(tokens == PADDING).nonzero()[0], len(tokens)):
            yield namespaces[number], [], tokens[start:stop]
            start = stop + 1

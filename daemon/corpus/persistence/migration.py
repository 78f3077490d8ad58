"""Read a snapshot of format 1 as current batches. No other module knows that format.

Format 1 has no ids and no times. A response gets an id from its content, and the file's time with
the mark `UNDATED`, because a file that was copied is newer than the responses in it.
"""

import hashlib
import os
import struct
from collections.abc import Iterator
from typing import IO, Final

import numpy as np
from numpy.typing import NDArray

from ngramd.daemon.corpus.store import batch
from ngramd.daemon.corpus.store.batch import UNDATED, Batch, SnapshotError
from ngramd.shm.limits import PADDING

OLD_VERSION: Final = 1

# The magic and the version are followed by the size of the names, and by two counts.
_HEADER: Final = struct.Struct("<12xIQQ")
_CHUNK_BYTES: Final = 1 << 20


def check_file(file: IO[bytes]) -> None:
    """Raise `SnapshotError` if the file's size, checksum or index is wrong."""
    names_bytes, responses, tokens = _read_header(file)
    body_bytes, digest = _HEADER.size + names_bytes + 8 * responses + 4 * tokens, hashlib.sha256()
    if (found := file.seek(0, os.SEEK_END)) != (promised := body_bytes + digest.digest_size):
        raise SnapshotError(f"it has {found} bytes, and its header promises {promised}")
    file.seek(0)
    for start in range(0, body_bytes, _CHUNK_BYTES):
        digest.update(file.read(min(_CHUNK_BYTES, body_bytes - start)))
    if digest.digest() != file.read():
        raise SnapshotError("its checksum is wrong")
    batch.check_lengths(*_read_index(file), tokens)


def read_batches(file: IO[bytes]) -> Iterator[Batch]:
    """Yield the responses of a file that has passed `check_file`."""
    saved_ms = max(os.fstat(file.fileno()).st_mtime_ns // 1_000_000, 1)
    for migrated in batch.identify(_read_responses(file), saved_ms):
        migrated.records["marks"] |= UNDATED
        yield migrated


def _read_header(file: IO[bytes]) -> tuple[int, ...]:
    file.seek(0)
    return _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))


def _read_index(file: IO[bytes]) -> tuple[list[str], NDArray[np.uint32], NDArray[np.uint32]]:
    names_bytes, responses, _ = _read_header(file)
    namespaces = batch.parse_namespaces(file.read(names_bytes))
    numbers, lengths = np.frombuffer(file.read(8 * responses), np.uint32).reshape(2, -1)
    return namespaces, numbers, lengths


def _read_responses(file: IO[bytes]) -> Iterator[tuple[str, list[int], NDArray[np.int32]]]:
    """Yield each response. A stray -1, which no engine generates, splits its response in two."""
    namespaces, numbers, lengths = _read_index(file)
    for number, length in zip(numbers, lengths, strict=True):
        tokens, start = np.frombuffer(file.read(4 * int(length)), np.int32), 0
        for stop in (*(tokens == PADDING).nonzero()[0], len(tokens)):
            yield namespaces[number], [], tokens[start:stop]
            start = stop + 1

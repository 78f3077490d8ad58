"""The snapshot's file format, which `docs/corpus.md` specifies."""

import contextlib
import hashlib
import json
import os
import struct
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Final

import numpy as np

from ngramd.daemon.corpus.contents import Contents
from ngramd.shm.limits import HISTORY_LEN_MAX
from ngramd.shm.namespaces import check_namespace

MAGIC: Final = b"\x89ngramd\n"
FORMAT_VERSION: Final = 1
PARTIAL_EXTENSION: Final = ".partial"

_HEADER: Final = struct.Struct("<8sIIQQ")  # Magic, version, bytes of names, responses, tokens.
_DIGEST_BYTES: Final = hashlib.sha256().digest_size


class SnapshotError(ValueError):
    """The file is no snapshot that this release can load. The message says why."""


def encode(contents: Contents) -> Iterator[memoryview]:
    names = json.dumps(contents.namespaces).encode()
    sizes = (len(names), len(contents.lengths), len(contents.tokens))
    digest = hashlib.sha256()
    for part in (_HEADER.pack(MAGIC, FORMAT_VERSION, *sizes), names, *contents[1:]):
        piece = np.frombuffer(part, np.uint8).data  # Both supported CPUs are little-endian.
        digest.update(piece)
        yield piece
    yield memoryview(digest.digest())


def is_snapshot(path: Path) -> bool:
    if not path.is_file():  # A look into a pipe would use up its start.
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def read_snapshot(path: Path) -> Contents:
    with path.open("rb") as file:
        return decode(file)


def decode(file: IO[bytes]) -> Contents:
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(MAGIC):
        raise SnapshotError("it does not start as a snapshot does")
    _, version, names_bytes, responses, tokens = _HEADER.unpack(header)
    if version != FORMAT_VERSION:
        raise SnapshotError(
            f"it has format version {version}, and this release reads {FORMAT_VERSION}"
        )
    expected = _HEADER.size + names_bytes + 8 * responses + 4 * tokens + _DIGEST_BYTES
    if (found := file.seek(0, os.SEEK_END)) != expected:
        raise SnapshotError(f"it has {found} bytes, and its header promises {expected}")
    file.seek(_HEADER.size)
    parts = [file.read(size) for size in (names_bytes, *[4 * responses] * 2, 4 * tokens)]
    digest = hashlib.sha256(header)
    for part in parts:
        digest.update(part)
    if digest.digest() != file.read():
        raise SnapshotError("its checksum is wrong")
    return _check_parts(*parts).without_padding()


def write_atomically(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    """Whatever goes wrong, `path` holds all of the new file or is as it was. The mode is 0600."""
    fd, partial = tempfile.mkstemp(PARTIAL_EXTENSION, f".{path.name[:100]}.", path.parent)
    try:
        with open(fd, "wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(fd)
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _check_parts(names: bytes, namespace_numbers: bytes, lengths: bytes, tokens: bytes) -> Contents:
    """A right checksum does not show that the writer was sound."""
    try:
        contents = Contents(
            json.loads(names),
            np.frombuffer(namespace_numbers, np.uint32),
            np.frombuffer(lengths, np.uint32),
            np.frombuffer(tokens, np.int32),
        )
        if not isinstance(contents.namespaces, list):
            raise TypeError("they are not a list")
        for namespace in contents.namespaces:
            check_namespace(namespace)
    except (TypeError, ValueError, RecursionError) as error:
        raise SnapshotError(f"its namespaces are malformed: {error}") from None
    if (contents.namespace_numbers >= len(contents.namespaces)).any():
        raise SnapshotError("a response has a namespace that is not listed")
    if contents.lengths.sum(dtype=np.uint64) != len(contents.tokens):
        raise SnapshotError("its responses' lengths do not add up to its tokens")
    if (contents.lengths > HISTORY_LEN_MAX).any():
        raise SnapshotError("it holds a response that no request could have given")
    return contents

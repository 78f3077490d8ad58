"""Read and write snapshots as streams, in the format that `docs/corpus.md` specifies."""

import contextlib
import hashlib
import os
import secrets
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Final, NamedTuple

from ngramd.daemon.corpus.persistence import migration
from ngramd.daemon.corpus.store.batch import END_FRAME, UNDATED, Batch, SnapshotError, read_frame

MAGIC: Final = b"\x89ngramd\n"
FORMAT_VERSION: Final = 2
PARTIAL_EXTENSION: Final = ".partial"

_START: Final = struct.Struct("<8sI")  # Magic, version.


def encode(batches: Iterable[Batch], for_import: bool = False) -> Iterator[bytes]:
    """Yield a snapshot in chunks. The mark `UNDATED` is dropped, unless this is `for_import`.

    Such a stream only crosses the mailbox. It is not a valid file, so it must never be saved.
    """
    digest = hashlib.sha256(start := _START.pack(MAGIC, FORMAT_VERSION))
    yield start
    for batch in batches:
        if len(batch.records):
            digest.update(frame := (batch if for_import else batch.without(UNDATED)).frame())
            yield frame
    digest.update(END_FRAME)
    yield END_FRAME + digest.digest()


def decode(read: Callable[[int], bytes], for_import: bool = False) -> Iterator[Batch]:
    """Yield the batches that `encode` was given. A wrong checksum raises only after the last."""
    digest = hashlib.sha256()

    def read_and_digest(size: int) -> bytes:
        digest.update(data := read(size))
        return data

    if (version := _read_version(read_and_digest)) != FORMAT_VERSION:
        raise SnapshotError(
            f"it has format version {version}, and this release reads 1 to {FORMAT_VERSION}"
        )
    while batch := read_frame(read_and_digest, UNDATED if for_import else 0):
        if batch.records["offset"].any():
            raise SnapshotError("it holds a response without its start")
        yield batch
    if read(digest.digest_size) != digest.digest():
        raise SnapshotError("its checksum is wrong")
    if read(1):
        raise SnapshotError("it goes on after its checksum")


class Snapshot(NamedTuple):
    """An open snapshot file that has been validated, and can be read any number of times."""

    file: IO[bytes]
    reader: Callable[[IO[bytes]], Iterator[Batch]] = lambda file: decode(file.read)

    def batches(self) -> Iterator[Batch]:
        self.file.seek(0)
        return self.reader(self.file)


@contextlib.contextmanager
def open_snapshot(path: Path) -> Iterator[Snapshot]:
    """Open a snapshot and validate all of it. Raise `SnapshotError` if it is damaged."""
    with path.open("rb") as file:
        if _read_version(file.read) == migration.OLD_VERSION:
            migration.check_file(file)
            yield Snapshot(file, migration.read_batches)
        else:
            for _ in Snapshot(file).batches():
                pass
            yield Snapshot(file)


def is_snapshot(path: Path) -> bool:
    if not path.is_file():  # Reading from a pipe would consume its first bytes.
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """Replace `path` with a complete new file of mode 0600, or leave it as it was."""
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

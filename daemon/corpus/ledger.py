"""The record of what has been forgotten, so that no older copy brings it back."""

import contextlib
import fcntl
import json
import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ngramd.daemon.corpus.batch import Batch
from ngramd.daemon.corpus.snapshot import sync_folder
from ngramd.shm.errors import DaemonError
from ngramd.shm.log import logger
from ngramd.shm.namespaces import NAMESPACE_BYTES_MAX, NESTING, check_namespace, stem_of
from ngramd.shm.native.linux import open_memory_file
from ngramd.shm.wire.records import TIME_MS_MAX

_FORMS: Final = ("NFC", "NFD")  # The ways in which systems spell an accent.


class Forgetting(NamedTuple):
    """It covers the responses that began by `until_ms`.

    A name stands for itself under every scope, unless it has one, and for a request's namespace of
    that name under an engine that has none.
    """

    name: str
    is_recursive: bool
    until_ms: int

    @classmethod
    def parse(cls, line: bytes) -> "Forgetting":
        """Raises `ValueError`."""
        try:
            fields = json.loads(line)
        except RecursionError:
            fields = None
        match fields:
            case {"name": str(name), "is_recursive": bool(is_recursive), "until_ms": int(until_ms)}:
                check_namespace(name)
                if 0 < until_ms <= TIME_MS_MAX:
                    return cls(name, is_recursive, until_ms)
        raise ValueError("it lacks a name, `is_recursive` or a time")

    def line(self) -> bytes:
        return json.dumps(self._asdict()).encode() + b"\n"

    def covers(self, namespace: str) -> bool:
        return (_normal(self.name), self.is_recursive) in _ways_to_forget(namespace)

    def spellings(self) -> set[str]:
        """For those who compare bytes, and know no scopes below a name."""
        name = stem_of(self.name) or self.name if self.is_recursive else self.name
        forms = {name, *(unicodedata.normalize(form, name) for form in _FORMS)}
        spellings = forms | {NESTING + form for form in forms}
        return {one for one in spellings if len(one.encode()) <= NAMESPACE_BYTES_MAX}


class Ledger:
    """A file that forked processes append to and read on in. With no path, it is in memory."""

    def __init__(self, path: Path | None) -> None:
        self._lock_path = _memory_file("ngramd-ledger-lock")
        self._path = path or _memory_file("ngramd-ledger")
        self._is_on_disk = path is not None
        self._read_bytes = 0
        self._times: dict[tuple[str, bool], int] = {}
        self.forgettings: list[Forgetting] = []

    def read_on(self) -> None:
        try:
            if not self._path.exists() or self._path.stat().st_size == self._read_bytes:
                return
            with self._path.open("rb") as file:
                file.seek(self._read_bytes)
                lines = [line for line in file if line.endswith(b"\n")]
        except OSError as error:
            raise DaemonError(f"cannot read {self._path}: {error.strerror}") from None
        self._read_bytes += sum(map(len, lines))
        for line in filter(bytes.strip, lines):
            try:
                self._note(Forgetting.parse(line))
            except ValueError as error:
                logger.warning("a line of %s is damaged, and is passed over: %s", self._path, error)

    def add(self, forgettings: Iterable[Forgetting]) -> None:
        with self._locked(fcntl.LOCK_EX):
            try:
                append_durably(self._path, b"".join(one.line() for one in forgettings))
                if self._is_on_disk:
                    sync_folder(self._path.parent)
            except OSError as error:
                message = f"cannot write {self._path} ({error.strerror}), so nothing is forgotten"
                raise DaemonError(message) from None
        self.read_on()

    @contextlib.contextmanager
    def unchanging(self) -> Iterator[None]:
        """Check and store within this, or a forget could come between the two."""
        with self._locked(fcntl.LOCK_SH):
            self.read_on()
            yield

    def forgotten_until_ms(self, namespace: str) -> int:
        """Or -1."""
        ways = _ways_to_forget(namespace) if self._times else ()
        return max((self._times.get(way, -1) for way in ways), default=-1)

    def covers(self, batch: Batch, is_dated: bool = True) -> NDArray[np.bool_]:
        began_ms: Any = batch.records["began_ms"] if is_dated else 0
        return np.asarray(began_ms <= batch.by_namespace(self.forgotten_until_ms), np.bool_)

    def _note(self, forgetting: Forgetting) -> None:
        self.forgettings.append(forgetting)
        way = _normal(forgetting.name), forgetting.is_recursive
        self._times[way] = max(self._times.get(way, -1), forgetting.until_ms)

    @contextlib.contextmanager
    def _locked(self, kind: int) -> Iterator[None]:
        with self._lock_path.open("rb") as file:
            fcntl.flock(file, kind)
            yield


def append_durably(path: Path, lines: bytes) -> None:
    """A line that a crash has left unfinished is ended first. A new file has the mode 0600."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600), "ab") as file:
        is_ended = file.tell() == 0 or os.pread(file.fileno(), 1, file.tell() - 1) == b"\n"
        file.write(lines if is_ended else b"\n" + lines)
        file.flush()
        os.fsync(file.fileno())


def _memory_file(name: str) -> Path:
    return Path(f"/proc/self/fd/{open_memory_file(name)}")


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _ways_to_forget(namespace: str) -> set[tuple[str, bool]]:
    """Each is a name, and whether it must be forgotten with its children."""
    stem = stem_of(namespace)
    scopes, stem, ways = ("", namespace[len(stem) :]), _normal(stem), set()
    for spelling in (stem, stem.removeprefix(NESTING)):
        ways |= {(spelling + scope, False) for scope in scopes}
        while spelling:
            ways |= {(spelling + scope, True) for scope in scopes}
            spelling = spelling.rpartition(NESTING)[0]
    return ways | {(_normal(namespace), True)}

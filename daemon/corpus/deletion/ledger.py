"""The record of what has been forgotten, so that no older copy brings it back."""

import contextlib
import fcntl
import json
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ngramd.daemon.corpus.persistence.line_files import append_lines, memory_file
from ngramd.daemon.corpus.store.batch import Batch
from ngramd.shm.log import logger
from ngramd.shm.namespaces import NAMESPACE_BYTES_MAX, NESTING, check_namespace, stem_of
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
    """The forgets that a daemon knows, in memory that all of its processes append to and read.

    The state folder has a copy. Nothing that befalls that file hides a forget from the daemon.
    """

    def __init__(self, known: Iterable[Forgetting] = ()) -> None:
        self._path = memory_file("ngramd-ledger")
        self._read_bytes = 0
        self._times: dict[tuple[str, bool], int] = {}
        self.forgettings: list[Forgetting] = []
        self.latest_ms = -1  # No response that began later is forgotten.
        self.add(known)

    def read_on(self) -> None:
        """Take in what other processes have added."""
        if self._path.stat().st_size == self._read_bytes:
            return
        with self._path.open("rb") as file:
            file.seek(self._read_bytes)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read_bytes += sum(map(len, lines))
        for forgetting in parse_lines(lines, "the ledger"):
            self._note(forgetting)

    def add(self, forgettings: Iterable[Forgetting]) -> None:
        with self._locked(fcntl.LOCK_EX):
            append_lines(self._path, b"".join(one.line() for one in forgettings))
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
        self.latest_ms = max(self.latest_ms, forgetting.until_ms)
        way = _normal(forgetting.name), forgetting.is_recursive
        self._times[way] = max(self._times.get(way, -1), forgetting.until_ms)

    @contextlib.contextmanager
    def _locked(self, kind: int) -> Iterator[None]:
        with self._path.open("rb") as file:
            fcntl.flock(file, kind)
            yield


def parse_lines(lines: Iterable[bytes], source: object) -> Iterator[Forgetting]:
    """Yield the forgets in these lines, and log each line that is damaged."""
    for line in filter(bytes.strip, lines):
        try:
            yield Forgetting.parse(line)
        except ValueError as error:
            logger.warning("a line of %s is damaged, and is passed over: %s", source, error)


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

"""Work out what a forget covers, and record it so that no older copy brings the responses back."""

import contextlib
import difflib
import fcntl
import heapq
import json
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ngramd.daemon.corpus.persistence.audit import AuditLog
from ngramd.daemon.corpus.persistence.line_files import append_lines, memory_file
from ngramd.daemon.corpus.store.batch import UNDATED, Batch, now_ms
from ngramd.shm.log import logger
from ngramd.shm.namespaces import NAMESPACE_BYTES_MAX, NESTING, Forgotten, check_namespace, stem_of
from ngramd.shm.wire.records import TIME_MS_MAX

_FORMS: Final = ("NFC", "NFD")  # Systems differ in how they encode an accent.
_NEAREST_MAX: Final = 5
_COMPARED_MAX: Final = 10_000  # Suggestions come from this many names, the closest in length.


class Forget(NamedTuple):
    """A forget covers a namespace's responses that began by `until_ms`.

    A name with no `@scope` covers every scope. It also covers `/name`, which is how an engine
    with no namespace of its own spells a request's.
    """

    name: str
    is_recursive: bool
    until_ms: int

    @classmethod
    def parse(cls, line: bytes) -> "Forget":
        """Parse a line of the ledger, or raise `ValueError`."""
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
        """Return each way to spell the name, for searches that compare bytes and ignore scopes."""
        name = stem_of(self.name) or self.name if self.is_recursive else self.name
        forms = {name, *(unicodedata.normalize(form, name) for form in _FORMS)}
        spellings = forms | {NESTING + form for form in forms}
        return {one for one in spellings if len(one.encode()) <= NAMESPACE_BYTES_MAX}


class Ledger:
    """The ledger lists a daemon's forgets, in memory that all of its processes append to and read.

    The state folder has a copy. Losing or damaging that file hides no forget from the daemon.
    """

    def __init__(self, known: Iterable[Forget] = ()) -> None:
        self._path = memory_file("ngramd-ledger")
        self._read_bytes = 0
        self._times: dict[tuple[str, bool], int] = {}  # By name and `is_recursive`.
        self.forgets: list[Forget] = []
        self.latest_ms = -1  # No response that began later is forgotten.
        self.add(known)

    def refresh(self) -> None:
        """Read the forgets that other processes have added."""
        if self._path.stat().st_size == self._read_bytes:
            return
        with self._path.open("rb") as file:
            file.seek(self._read_bytes)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read_bytes += sum(map(len, lines))
        for forget in parse_lines(lines, "the ledger"):
            self.forgets.append(forget)
            self.latest_ms = max(self.latest_ms, forget.until_ms)
            key = _normal(forget.name), forget.is_recursive
            self._times[key] = max(self._times.get(key, -1), forget.until_ms)

    def add(self, forgets: Iterable[Forget]) -> None:
        with self._path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            append_lines(self._path, b"".join(one.line() for one in forgets))
        self.refresh()

    @contextlib.contextmanager
    def read_lock(self) -> Iterator[None]:
        """Hold off new forgets, so that none comes between checking a response and storing it."""
        with self._path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            self.refresh()
            yield

    def forgotten_until_ms(self, namespace: str) -> int:
        """Return the time of the latest forget that covers the namespace, or -1 if none does."""
        keys = _ways_to_forget(namespace) if self._times else ()
        return max((self._times.get(key, -1) for key in keys), default=-1)

    def covers(self, batch: Batch) -> NDArray[np.bool_]:
        """Return which responses are forgotten. An undated one counts as older than any forget."""
        began_ms = np.where(batch.has(UNDATED), 0, batch.records["began_ms"])
        return np.asarray(began_ms <= batch.by_namespace(self.forgotten_until_ms), np.bool_)


def parse_lines(lines: Iterable[bytes], source: object) -> Iterator[Forget]:
    """Yield the forgets in these lines, and log each line that is damaged."""
    for line in filter(bytes.strip, lines):
        try:
            yield Forget.parse(line)
        except ValueError as error:
            logger.warning("a line of %s is damaged, and is skipped: %s", source, error)


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _ways_to_forget(namespace: str) -> set[tuple[str, bool]]:
    """Return the name and the `is_recursive` of every forget that would cover the namespace."""
    stem = stem_of(namespace)
    scopes, stem, ways = ("", namespace[len(stem) :]), _normal(stem), set()
    for spelling in (stem, stem.removeprefix(NESTING)):
        ways |= {(spelling + scope, False) for scope in scopes}
        while spelling:
            ways |= {(spelling + scope, True) for scope in scopes}
            spelling = spelling.rpartition(NESTING)[0]
    return ways | {(_normal(namespace), True)}


def record_forget(
    ledger: Ledger,
    audit_log: AuditLog,
    held: Iterable[Batch],
    name: str,
    is_recursive: bool,
    by: object,
) -> Forgotten:
    """Add a forget to the ledger and the audit log, and return what it covers of `held`."""
    check_namespace(name)
    forget = Forget(name, is_recursive, 0)
    covered, others = set[str](), set[str]()
    newest_ms = responses = tokens = 0
    for batch in held:
        for namespace in set(batch.namespaces) - covered - others:
            (covered if forget.covers(namespace) else others).add(namespace)
        records = batch.records[batch.by_namespace(covered.__contains__).astype(np.bool_)]
        newest_ms = max(newest_ms, int(records["began_ms"].max(initial=0)))  # A clock may go back.
        responses, tokens = responses + len(records), tokens + int(records["length"].sum())
    ledger.add([forget._replace(until_ms=max(now_ms(), newest_ms))])
    counts = {"namespaces": len(covered), "responses": responses, "tokens": tokens}
    audit_log.add("forget", by, name=name, recursive=is_recursive, **counts)
    part = f"{NESTING}{stem_of(name).strip(NESTING)}{NESTING}"
    related = sorted(one for one in others if part in f"{NESTING}{stem_of(one)}{NESTING}")
    return Forgotten(sorted(covered), related, [] if covered else nearest_names(name, others), [])


def nearest_names(name: str, namespaces: Iterable[str]) -> list[str]:
    """Return the namespaces that the user may have meant by `name`, best first."""
    by_spelling: dict[str, str] = {}
    stems = sorted(set(map(stem_of, namespaces)), reverse=True)
    for stem in stems:
        parts = stem.strip(NESTING).casefold().split(NESTING)
        by_spelling |= dict.fromkeys((parts[0], parts[-1]), stem)
    by_spelling |= {stem.casefold(): stem for stem in stems}  # A whole name goes before a part.
    spellings = heapq.nsmallest(_COMPARED_MAX, by_spelling, lambda one: abs(len(one) - len(name)))
    matches = difflib.get_close_matches(stem_of(name).casefold(), spellings, _NEAREST_MAX)
    return list(dict.fromkeys(by_spelling[match] for match in matches))

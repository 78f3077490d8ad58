"""Batches of responses outside the corpus's ring: in a snapshot, an import, or a fleet's log."""

import collections
import hashlib
import json
import struct as packing
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ngramd.daemon.corpus.store.headers import FINISHED, IS_PINNED, SHARED
from ngramd.daemon.corpus.store.layout import NEVER_MS
from ngramd.shm.limits import HISTORY_LEN_MAX, PADDING
from ngramd.shm.namespaces import check_namespace
from ngramd.shm.native.structs import Int32, Struct, struct
from ngramd.shm.wire.records import ID_MASK, TIME_MS_MAX

# This mark says that `began_ms` is only an upper bound. Retention uses that time, but every forget
# of the namespace covers the response. The mark is never stored in the ring, a file or a log.
UNDATED: Final = 1 << 4

# A batch ends once it has reached either limit, so that it takes about a megabyte.
RECORDS_AT_ONCE: Final = 8192
TOKENS_AT_ONCE: Final = 1 << 18

_SIZES: Final = packing.Struct("<III")  # Bytes of names, records, tokens.
_SIZES_MAX: Final = (1 << 25, 1 << 16, 1 << 23)
END_FRAME: Final = _SIZES.pack(0, 0, 0)


class SnapshotError(ValueError):
    """The data cannot be read as responses by this release. The message says why."""


@struct
class Record(Struct):
    """A record describes a response. In a fleet's log, it may describe only a chunk of one."""

    id: int
    began_ms: int
    namespace: Int32  # An index into the batch's `namespaces`.
    offset: Int32  # How many of the response's tokens came before this chunk.
    length: Int32
    marks: Int32


RECORD: Final = np.dtype(Record)


class Batch(NamedTuple):
    namespaces: list[str]
    records: NDArray[Any]
    tokens: NDArray[np.int32]  # The tokens of all records, concatenated.

    def only(self, is_chosen: NDArray[np.bool_]) -> "Batch":
        """Return a copy with the chosen records, and no trace of the others, not even a name."""
        records = self.records[is_chosen]
        used, records["namespace"] = np.unique(records["namespace"], return_inverse=True)
        tokens = self.tokens[np.repeat(is_chosen, self.records["length"])]
        return Batch([self.namespaces[number] for number in used], records, tokens)

    def without(self, mark: int) -> "Batch":
        """Return a copy in which no record has this mark."""
        records = self.records.copy()
        records["marks"] &= ~mark
        return self._replace(records=records)

    def split(self, tokens_max: int) -> Iterator["Batch"]:
        """Yield parts that each have one namespace, and end once they reach `tokens_max`."""
        stops = self.records["length"].cumsum()
        texts, sizes = np.split(self.tokens, stops[:-1]), self.records["length"].tolist()
        parts: dict[int, list[list[int]]] = collections.defaultdict(lambda: [[]])
        room = [tokens_max] * len(self.namespaces)
        for row, number in enumerate(self.records["namespace"].tolist()):
            if room[number] <= 0:
                parts[number].append([])
                room[number] = tokens_max
            parts[number][-1].append(row)
            room[number] -= sizes[row] + RECORD.itemsize // 4
        for number, its_parts in parts.items():
            for rows in its_parts:
                records = self.records[rows]
                records["namespace"] = 0
                tokens = np.concatenate([texts[row] for row in rows])
                yield Batch([self.namespaces[number]], records, tokens)

    def by_namespace(self, value_of: Callable[[str], Any]) -> NDArray[Any]:
        """Return `value_of` each record's namespace, calling it once per namespace."""
        return np.take([value_of(name) for name in self.namespaces], self.records["namespace"])

    def has(self, mark: int) -> NDArray[np.bool_]:
        return np.asarray(self.records["marks"] & mark, np.bool_)

    def oldest_unpinned_ms(self) -> int:
        """Return when the oldest response that can expire began, or NEVER_MS."""
        return int(self.records["began_ms"][~self.has(IS_PINNED)].min(initial=NEVER_MS))

    def has_expired(self, until_ms: int) -> NDArray[np.bool_]:
        """Return which responses are unpinned and began by `until_ms`."""
        return ~self.has(IS_PINNED) & (self.records["began_ms"] <= until_ms)

    def frame(self) -> bytes:
        """Encode the batch as `docs/corpus.md` specifies. Both supported CPUs are little-endian."""
        names = json.dumps(self.namespaces).encode()
        sizes = _SIZES.pack(len(names), len(self.records), len(self.tokens))
        return b"".join([sizes, names, self.records.tobytes(), self.tokens.tobytes()])


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def join(batches: Sequence[Batch]) -> Batch:
    records = np.frombuffer(b"".join(batch.records.tobytes() for batch in batches), RECORD).copy()
    names = [name for batch in batches for name in batch.namespaces]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    firsts = np.cumsum([0, *(len(batch.namespaces) for batch in batches[:-1])])
    records["namespace"] += np.repeat(firsts, [len(batch.records) for batch in batches])
    records["namespace"] = np.array([numbers[name] for name in names])[records["namespace"]]
    return Batch(list(numbers), records, np.concatenate([batch.tokens for batch in batches]))


def read_frame(read: Callable[[int], bytes], extra_marks: int = 0) -> Batch | None:
    """Decode and validate an untrusted frame. Return None for `END_FRAME`."""

    def read_all(size: int) -> bytes:
        if len(data := read(size)) < size:
            raise SnapshotError("it ends too soon")
        return data

    names_bytes, count, tokens = sizes = _SIZES.unpack(read_all(_SIZES.size))
    if not any(sizes):
        return None
    if any(size > size_max for size, size_max in zip(sizes, _SIZES_MAX, strict=True)):
        raise SnapshotError("a frame is larger than any may be")
    batch = Batch(
        parse_namespaces(read_all(names_bytes)),
        np.frombuffer(read_all(count * RECORD.itemsize), RECORD).copy(),
        np.frombuffer(read_all(tokens * 4), np.int32),
    )
    records = batch.records
    check_lengths(batch.namespaces, records["namespace"], records["length"], tokens)
    highest = {"id": ID_MASK, "began_ms": TIME_MS_MAX}
    for field, value_max in (*highest.items(), ("offset", HISTORY_LEN_MAX - records["length"])):
        if ((records[field] < 0) | (records[field] > value_max)).any():
            raise SnapshotError(f"a response's {field} is out of range")
    if batch.has(~(FINISHED | IS_PINNED | SHARED | extra_marks)).any():
        raise SnapshotError("a response's marks is out of range")
    if PADDING in batch.tokens:
        raise SnapshotError(f"a response has the token {PADDING}")
    return batch


def parse_namespaces(text: bytes) -> list[str]:
    try:
        namespaces = json.loads(text)
        if not isinstance(namespaces, list):
            raise TypeError("they are not a list")
        for namespace in namespaces:
            check_namespace(namespace)
    except (TypeError, ValueError, RecursionError) as error:
        raise SnapshotError(f"its namespaces are malformed: {error}") from None
    return namespaces


def check_lengths(
    namespaces: list[str], numbers: NDArray[Any], lengths: NDArray[Any], tokens: int
) -> None:
    if ((numbers < 0) | (numbers >= len(namespaces))).any():
        raise SnapshotError("a response has a namespace that is not listed")
    if lengths.sum(dtype=np.int64) != tokens:
        raise SnapshotError("its responses' lengths do not add up to its tokens")
    if ((lengths < 0) | (lengths > HISTORY_LEN_MAX)).any():
        raise SnapshotError("it holds a response that no request could have given")


def identify(
    responses: Iterable[tuple[str, ArrayLike, ArrayLike]], began_ms: int
) -> Iterator[Batch]:
    """Yield batches of finished responses, each given as a namespace, a prompt and tokens.

    An id is a hash of those three plus a count of repeats, so the same file gives the same ids.
    """
    repeats: collections.Counter[int] = collections.Counter()
    numbers: dict[str, int] = {}
    records, texts, token_count = [], [], 0
    for namespace, prompt, tokens in responses:
        text = np.asarray(tokens, np.int32)
        if len(text) == 0:
            continue
        digest = hashlib.blake2b(f"{len(text)} {namespace}\0".encode(), digest_size=8)
        digest.update(np.asarray(prompt, np.int32).tobytes() + text.tobytes())
        content = int.from_bytes(digest.digest(), "little")
        response_id = content + repeats[content] & ID_MASK
        repeats[content] += 1
        number = numbers.setdefault(namespace, len(numbers))
        records.append((response_id, began_ms, number, 0, len(text), FINISHED))
        texts.append(text)
        token_count += len(text)
        if len(records) == RECORDS_AT_ONCE or token_count >= TOKENS_AT_ONCE:
            yield Batch(list(numbers), np.array(records, RECORD), np.concatenate(texts))
            numbers, records, texts, token_count = {}, [], [], 0
    if records:
        yield Batch(list(numbers), np.array(records, RECORD), np.concatenate(texts))

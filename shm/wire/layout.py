"""Declare the layout of the segment, and who writes each word.

The segment is one `Control` followed by every lane's two rings. Words with different writers lie
128 bytes apart, so that neither a cache line nor its prefetched neighbour is shared.
"""

import ctypes
from typing import Annotated, Final, NamedTuple

from ngramd.shm.limits import CLIENTS_MAX, WORKERS_MAX
from ngramd.shm.native.structs import WORD_BYTES, Float64, Struct, struct
from ngramd.shm.wire.latency import BUCKETS

MAGIC: Final = int.from_bytes(b"ngramd\0\0", "little")
WIRE_VERSION: Final = 5

SEGMENT_BYTES_MAX: Final = 16 << 20
TOKEN_RING_WORDS_MAX: Final = 16_384  # Larger rings only spread the steps over more cache lines.
NO_CPU: Final = -1

SUPERVISOR_LOCK_BYTE: Final = 0
MAILBOX_LOCK_BYTE: Final = 1
FIRST_CLIENT_LOCK_BYTE: Final = 2
SWITCHES_LOCK_BYTE: Final = FIRST_CLIENT_LOCK_BYTE + CLIENTS_MAX
SWITCHES_MAX: Final = 256
MODE_BITS: Final = 2
MESSAGE_BYTES: Final = 32_768
TEXT_BYTES: Final = 256
NAMED_COUNTERS_MAX: Final = 256
OTHERS: Final = 0  # The shared counters of all names that do not fit in a `CounterTable`.


@struct
class Header(Struct):
    """The supervisor writes this. No version moves `magic`, `wire_version` or `stop_requested`."""

    magic: int
    wire_version: int
    ready: int
    pid: int
    workers: int
    started_unix_s: int
    memory_limit_bytes: int
    last_tick_unix_ms: int
    corpus_bytes: int
    drafters_digest: int  # See `options.digest_drafters`.
    progress: int  # Increases while a start or a stop is making progress.
    loaded_tokens: int  # The total that corpus jobs have stored. One job writes at a time.
    _pad0: Annotated[list[int], 4]
    stop_requested: int  # `ngramd stop` writes. Unlike a signal, this crosses containers.
    _pad1: Annotated[list[int], 15]


@struct
class Doorbell(Struct):
    """One process sleeps on a doorbell, and others wake it. See `doorbell.py`."""

    sleeps: int  # The sleeper writes: odd while it sleeps, and new for each sleep.
    cpu: int  # The sleeper writes: where it last ran.
    _pad0: Annotated[list[int], 14]
    wakeups: int  # The futex word. Wakers add to it atomically.
    _pad1: Annotated[list[int], 15]


WAKEUPS_OFFSET: Final[int] = Doorbell.wakeups.offset  # type: ignore[attr-defined]


@struct
class WorkerCounters(Struct):
    """The worker writes these. Each is a running total unless it says otherwise."""

    heartbeat: int
    requests: int  # How many are open now.
    memory_bytes: int  # What histories and indexes use now.
    unindexed_requests: int  # How many are waiting to be indexed now.
    drafts: int  # Empty drafts count too.
    memory_refusals: int
    malformed_records: int
    stored_tokens: int  # Tokens added to the corpus.
    wipes_done: int  # The last `wipes_asked` that the worker has carried out.
    warming_drafts: int  # Drafts made only to warm the CPU's caches.
    _pad: Annotated[list[int], 6]


@struct
class WorkerSlot(Struct):
    doorbell: Doorbell
    counters: WorkerCounters
    has_requests: int  # The worker writes, and rarely: other workers read it at every step.
    _pad0: Annotated[list[int], 15]
    pid: int  # The supervisor writes.
    restarts: int  # The supervisor writes.
    wipes_asked: int  # A corpus job writes, to have the worker wipe its lanes' rings.
    _pad1: Annotated[list[int], 13]


@struct
class TrafficCounters(Struct):
    """The client counts its steps here. `admin.status.Traffic` explains the fields."""

    steps: int
    hits: int
    misses: int
    timeouts: int
    drafted_tokens: int
    accepted_tokens: int
    hurried: int
    shed: int


@struct
class ClientSlot(Struct):
    """The client that holds this slot's lock byte writes here, and in its side of its lanes.

    The counts go on from one client to the next, so that the daemon's totals never fall.
    """

    doorbell: Doorbell
    pid: int  # 0 when no client is attached.
    latency_sum_ns: int
    traffic: TrafficCounters
    traffic_before: TrafficCounters  # The value of `traffic` when this client attached.
    attaches: int  # This total and the next two fields outlast a client, for the daemon's log.
    last_pid: int
    engine: int  # The index of the client's counters in `Control.engines`.
    _pad: Annotated[list[int], 11]
    latency_buckets: Annotated[list[int], BUCKETS]


@struct
class LaneSide(Struct):
    """One party of a lane writes these. Positions count words since the epoch began."""

    epoch: int
    written: int  # The write position in the ring that this party fills.
    read: int  # The read position in the ring that this party drains.
    delays: int  # Increases while a worker prepares for a record, so the lane won't look stuck.
    _pad: Annotated[list[int], 12]


@struct
class LaneHeader(Struct):
    client: LaneSide
    worker: LaneSide


@struct
class Message(Struct):
    serial: int
    size_bytes: int
    checksum: int
    text: Annotated[list[int], MESSAGE_BYTES // 8]
    _pad: Annotated[list[int], 13]


@struct
class Mailbox(Struct):
    question: Message  # Whoever holds the mailbox's lock byte writes.
    answer: Message  # The supervisor or its corpus job writes.


@struct
class CorpusFigures(Struct):
    """The supervisor or its corpus job writes these. See `admin.status.CorpusStatus`."""

    held_bytes: int
    pinned_bytes: int
    share_bytes: int
    tenants: int
    evicted_responses: int
    retention_s: int
    has_state_dir: int
    saved_unix_ms: int
    save_failures: int
    is_deletion_stuck: int  # The last attempt to delete what is forgotten or expired has failed.
    _pad: Annotated[list[int], 6]


@struct
class FleetFigures(Struct):
    """The fleet's process writes these. See `admin.status.FleetStatus`."""

    heartbeat: int
    synced_unix_ms: int
    sent_tokens: int
    received_tokens: int
    shared_forgets: int  # How many of the ledger's forgets the log and process have applied.
    _pad: Annotated[list[int], 11]
    address: Annotated[list[int], TEXT_BYTES // 8]  # UTF-8, and then zeros. Empty with no fleet.
    problem: Annotated[list[int], TEXT_BYTES // 8]


@struct
class NamedCounters(Struct):
    """Clients add atomically to an engine's or a namespace's counters. See `admin.counters`."""

    steps: int
    waited_ns: int
    rows: int
    drafted_tokens: int
    accepted_tokens: int
    head_accepted_tokens: int
    late: int
    shed: int
    shadow_accepted_tokens: int
    with_ns: int  # This and the next are the estimates of `client/governor/speedup.py`.
    without_ns: int
    past_with_ns: int  # The supervisor writes how much of those two is no longer recent.
    past_without_ns: int
    own_mode: int  # This and the next two are an engine's, and its latest client writes them.
    draft_len: Float64
    verify_cost: Float64
    name_size: int
    name: Annotated[list[int], TEXT_BYTES // 8]


@struct
class CounterKey(Struct):
    key: int  # 0 while it is free. A client claims it, and the daemon frees it.


@struct
class CounterTable(Struct):
    keys: Annotated[list[CounterKey], NAMED_COUNTERS_MAX]
    items: Annotated[list[NamedCounters], NAMED_COUNTERS_MAX]


@struct
class SwitchEntry(Struct):
    key: int  # As a CounterKey's, for the engine's name. It is 0 while the entry is free.
    setting: int  # The mode, and above its MODE_BITS the longest draft.
    name: Annotated[list[int], TEXT_BYTES // 8]


@struct
class Switches(Struct):
    """Whoever holds the switches' lock byte writes `serial` and `entries`."""

    serial: int  # It increases after each change.
    tried_serial: int  # The supervisor writes the last one that it has tried to save, and
    problem: Annotated[list[int], TEXT_BYTES // 8]  # why that failed, if it did.
    entries: Annotated[list[SwitchEntry], SWITCHES_MAX]


@struct
class Control(Struct):
    header: Header
    workers: Annotated[list[WorkerSlot], WORKERS_MAX]
    clients: Annotated[list[ClientSlot], CLIENTS_MAX]
    lanes: Annotated[list[LaneHeader], WORKERS_MAX * CLIENTS_MAX]
    mailbox: Mailbox
    corpus: CorpusFigures
    fleet: FleetFigures
    engines: CounterTable
    namespaces: CounterTable
    switches: Switches


def read_text(field: list[int]) -> str:
    return bytes(field).partition(b"\0")[0].decode(errors="ignore")


def write_text(field: list[int], text: str) -> None:
    data = text.encode(errors="backslashreplace")[: len(field) * 8].ljust(len(field) * 8, b"\0")
    ctypes.memmove(field, data, len(data))  # type: ignore[arg-type]


def lane_number(worker: int, client: int) -> int:
    """Return a lane's index. A worker's lanes are adjacent, because it polls them all."""
    return worker * CLIENTS_MAX + client


class Geometry(NamedTuple):
    """The ring sizes follow from the number of workers. Each is a power of two."""

    lanes: int
    token_ring_words: int
    draft_ring_words: int

    @classmethod
    def for_workers(cls, workers: int) -> "Geometry":
        geometry = cls(workers * CLIENTS_MAX, TOKEN_RING_WORDS_MAX, TOKEN_RING_WORDS_MAX // 2)
        while geometry.segment_bytes > SEGMENT_BYTES_MAX:
            words = geometry.token_ring_words // 2
            geometry = cls(geometry.lanes, words, words // 2)
        return geometry

    @property
    def segment_bytes(self) -> int:
        return self.token_ring_offset(self.lanes)

    def token_ring_offset(self, lane: int) -> int:
        lane_words = self.token_ring_words + self.draft_ring_words
        return ctypes.sizeof(Control) + lane * lane_words * WORD_BYTES

    def draft_ring_offset(self, lane: int) -> int:
        return self.token_ring_offset(lane) + self.token_ring_words * WORD_BYTES

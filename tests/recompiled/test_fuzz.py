"""Fuzz both record decoders, with numba's bounds checks on.

Random bytes rarely get past a header, so these are well-formed records with a word changed.
"""

import ctypes
import random
import sys

import numpy as np
import pytest

from ngramd.daemon.corpus.store.layout import CorpusMemory
from ngramd.daemon.drafters.dispatch import new_workspaces
from ngramd.daemon.drafters.ngram.index import Index
from ngramd.daemon.worker.deferred import do_deferred_work
from ngramd.daemon.worker.serving import has_news, serve_lane, warm_cache
from ngramd.daemon.worker.state import Limits, WorkerState, assign, new_worker_state
from ngramd.shm import Client, DraftOptions
from ngramd.shm.limits import HISTORY_LEN_MAX, REQUESTS_MAX, WORKERS_MAX
from ngramd.shm.native.compiler import compile_entry
from ngramd.shm.native.memory import struct_at, words
from ngramd.shm.options import TIES, digest_drafters
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire import records
from ngramd.shm.wire.lane import locate_port
from ngramd.shm.wire.records import DRAFT, LOST, OPEN, RESEND, SCORED_DRAFT, TREE_DRAFT
from tests.support.processes import run
from tests.support.suffix_traffic import paths_of

ROUNDS = 30_000
ODD_WORDS = [0, 1, -1, 2, 255, 256, 257, 1024, 1025, REQUESTS_MAX, HISTORY_LEN_MAX, 2**31 - 1]


class Forger:
    """Play one side of lane 0 in plain Python."""

    def __init__(self, segment, as_worker, rng):
        self.rng = rng
        header = segment.control.lanes[0]
        self.own, self.peer = (header.client, header.worker)[:: -1 if as_worker else 1]
        span = locate_port(segment.control, segment.geometry, 0, 0, as_worker=as_worker).outgoing
        self.ring = np.frombuffer(
            segment.memory, np.int32, span.size, span.address - segment.address
        )

    def restart(self, epoch):
        self.own.written = self.own.read = 0
        self.own.epoch = epoch

    def write(self, kind, *fields):
        rng = self.rng
        record = [(len(fields) + 1) << 8 | kind, *fields]
        if rng.random() < 0.03:
            position = rng.randrange(min(32 if kind == OPEN else 8, len(record)))
            nearby = record[position] + rng.choice([-256, -1, 1, 256])
            odd = [nearby, rng.choice(ODD_WORDS), -(2**31), rng.randrange(-(2**31), 2**31)]
            record[position] = rng.choice(odd)
        self.ring.put(range(self.own.written, self.own.written + len(record)), record, mode="wrap")
        self.own.written += len(record) + (rng.randint(-9, 999) if rng.random() < 0.002 else 0)
        self.own.read = self.peer.written + (rng.randint(-999, 9) if rng.random() < 0.002 else 0)

    def tokens(self, count_max):
        return self.rng.choices(
            [0, 1, 2, -5, 900], [9, 9, 9, 1, 1], k=self.rng.randint(0, count_max)
        )


def serve_once(address):
    state = struct_at(WorkerState, address)
    if has_news(state.lanes[0]):
        serve_lane(state, 0)
    for _ in range(8):
        do_deferred_work(state)
    warm_cache(state, 0)


def read_past_the_ring(address):
    ring = words(struct_at(WorkerState, address).lanes[0].port.incoming)
    return ring[len(ring)]


def opening(slot, rng):
    """Return the record, and how many of the history's first tokens it says are missing."""
    shortest = rng.choice([1, 2, 5, 20])
    options = rng.choice(
        [
            DraftOptions(
                prompt_lookup_min=shortest, prompt_lookup_max=shortest + 9, tie=rng.choice(TIES)
            ),
            DraftOptions(
                drafter="suffix",
                min_confidence=0,
                namespace=rng.choice([None, "a", "b" * 255]),
                base_namespace=rng.choice([None, None, "c", "b" * 254]),
                prediction=rng.choice([(), (1,)]),
                tree=rng.random() < 0.5,
            ),
        ]
    )
    prompt_len, history_len = sorted(rng.choices([0, 5, 2000], k=2))
    takes_chunks = options.drafter == "suffix" and not options.prediction
    missing_len = rng.choice([0, prompt_len]) if takes_chunks else 0
    encoded_options = records.encode_options(options, rng.randrange(50), 1)
    fields = history_len, prompt_len, missing_len, rng.randrange(2), *encoded_options
    return (OPEN, slot, *fields), missing_len


def fuzz_worker(segment, rng):
    corpus = CorpusMemory(1 << 20)
    workspaces = new_workspaces(corpus)
    state = new_worker_state(segment, corpus, workspaces, Limits(1 << 20, 1 << 62))
    assign(state, segment, 0)
    address = ctypes.addressof(state)
    with pytest.raises(IndexError):  # So the checks really are on.
        compile_entry(read_past_the_ring)(address)
    serve, forger = compile_entry(serve_once), Forger(segment, False, rng)
    counters = segment.control.workers[0].counters
    missing_lens, indexed, chunks = {}, 0, 0
    for _ in range(ROUNDS):
        if forger.peer.epoch <= 0:
            forger.restart(forger.own.epoch + 1)
            missing_lens.clear()
            serve(address)
        for _ in range(rng.randint(1, 3)):
            slot = rng.choice([0, 0, 0, REQUESTS_MAX - 1])
            if slot not in missing_lens or rng.random() < 0.01:
                record, missing_lens[slot] = opening(slot, rng)
                forger.write(*record)
            elif rng.random() < 0.01:
                forger.write(rng.choice([records.FINISH, records.COMPLETE]), slot)
                del missing_lens[slot]
            elif missing_lens[slot] and rng.random() < 0.5:
                chunk = forger.tokens(min(missing_lens[slot], 600))
                forger.write(records.PREPEND, slot, *chunk)
                missing_lens[slot] -= len(chunk)
                chunks += 1
            elif rng.random() < 0.5:
                forger.write(records.APPEND, slot, *forger.tokens(300))
            else:
                kind = rng.choice([records.ASK, records.ASK, records.HURRIED_ASK])
                forger.write(kind, slot, 1, 0, rng.randint(0, 20), *forger.tokens(5))
        serve(address)
        for _ in range(100):  # A blocking request's ASK waits for the indexer.
            if forger.peer.read < forger.own.written:
                serve(address)
        shown = state.requests[0].shown
        indexed += shown.drafter == 0 and Index.from_buffer(shown.own).ends_indexed > 0
    assert min(counters.drafts, counters.malformed_records, indexed, chunks) > 200
    assert corpus.control.blocks_taken > 3 * corpus.block_count
    forger.restart(forger.own.epoch + 1)
    serve(address)
    assert counters.requests == counters.memory_bytes == 0


def fuzz_client(segment, rng):
    forger = Forger(segment, True, rng)
    segment.control.header.drafters_digest = digest_drafters()
    client = Client(segment, deadline_ms=0.01)
    kinds = ({}, {"drafter": "suffix"}, {"drafter": "suffix", "tree": True})
    requests = [client.open([1, 2], DraftOptions(vocab_size=500, **kind)) for kind in kinds]
    lane = client._attachment.state.owner.lanes[0]
    drafted = resets = branched = 0
    for _ in range(ROUNDS):
        if forger.own.epoch != forger.peer.epoch:
            forger.restart(forger.peer.epoch)
            resets += 1
        forger.own.read = forger.peer.written
        k = rng.randint(0, 9)
        client.submit(requests, [[]] * 3, k)
        for row in rng.sample(range(3), 3):
            tokens = forger.tokens(k)
            scores = [rng.randrange(-(2**31), 2**31) for _ in tokens[::2]]
            kind, rest = rng.choices(
                [(DRAFT, tokens), (SCORED_DRAFT, tokens + scores), (LOST, []), (RESEND, [])],
                [9, 9, 1, 1],
            )[0]
            if rng.random() < (0.7 if row == 2 else 0.01):
                links = bytes(rng.randint(0, n + (rng.random() < 0.01)) for n in range(len(tokens)))
                links = np.frombuffer(links + bytes(-len(links) % 4), np.int32).tolist()
                kind, rest = TREE_DRAFT, tokens + scores + links
            forger.write(kind, client._step.number, row, *rest)
        drafts = client.collect()
        assert (drafts.lengths <= k).all()
        assert all(0 <= token < 500 for row in drafts.tolist() for token in row)
        assert ((drafts.confidences >= 0) & (drafts.confidences <= 1)).all()
        depths = [list(map(len, paths)) for paths in paths_of(drafts)]
        assert all(row == list(range(1, len(row) + 1)) for row in depths[:2])
        branched += len(set(depths[2])) < len(depths[2])
        drafted += drafts.lengths.any()
        lane.is_stuck = lane.is_behind and lane.is_open  # Sooner than the client would.
    assert min(drafted, resets, branched) > 200


@pytest.mark.parametrize("decoder", ["worker", "client"])
def test_no_record_makes_the_decoder_leave_its_memory(name, decoder):
    command = sys.executable, "-m", "tests.recompiled.test_fuzz", name, decoder
    result = run(*command, env={"NUMBA_BOUNDSCHECK": "1"})
    assert result.stdout == "survived\n"


if __name__ == "__main__":
    own_segment = Segment.create(sys.argv[1], WORKERS_MAX)
    own_segment.unlink()
    {"worker": fuzz_worker, "client": fuzz_client}[sys.argv[2]](own_segment, random.Random(0))
    print("survived")

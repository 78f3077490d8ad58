"""Check the corpus's kernels against brute force, and against a writer that is a lap late."""

import ctypes
import random

import numpy as np
import pytest

from ngramd.daemon.corpus.index.contexts import LEAD_LEN, MATCH_LEN_MAX, Window
from ngramd.daemon.corpus.store import blocks
from ngramd.daemon.corpus.store.layout import BLOCK_CELLS, TOKEN, CorpusMemory
from ngramd.daemon.corpus.store.reading import Reader
from ngramd.daemon.corpus.store.storing import Response, store_tokens, write_value
from ngramd.daemon.corpus.store.writer import Writer
from ngramd.daemon.drafters.suffix.sources import CORPUS, Sources, compare_context, token_at
from ngramd.shm.namespaces import Namespace
from ngramd.shm.native.compiler import compile_entry
from ngramd.shm.native.memory import Span, struct_at, words
from ngramd.shm.native.structs import allocate
from tests.support.corpus import responses_in


def write(writer_address, namespace_address, response_address, span_address, checks_first):
    writer, response = struct_at(Writer, writer_address), struct_at(Response, response_address)
    namespace, text = struct_at(Namespace, namespace_address), words(struct_at(Span, span_address))
    if checks_first:
        store_tokens(writer, namespace, response, text, 0, len(text), 0)
    else:
        write_value(writer, namespace, response, TOKEN, text[0])
    return response.last_position


def read(sources_address, position, window_address):
    sources = struct_at(Sources, sources_address)
    blocks.refresh(sources.corpus)
    token = token_at(sources, CORPUS, position)
    if token < 0:
        return token, 0
    return token, compare_context(sources, CORPUS, position, struct_at(Window, window_address))[0]


def contents_of(corpus):
    return responses_in(found.batch for found in Reader(corpus).scan())


class Worker:
    """Write and read one namespace, as one worker would."""

    def __init__(self, corpus, name):
        self.namespace = Namespace.of(name)
        self.sources = Sources(namespace=ctypes.addressof(self.namespace), corpus=corpus.view())
        self.response, self.writer = Response(id=len(name), began_ms=1), allocate(Writer)
        self.writer.corpus = corpus.view()
        self.text = np.zeros(100_000, np.int32)
        self.span = Span(self.text.ctypes.data, 0)

    def write(self, token, checks_first=True):
        self.text[self.span.size] = token
        self.span.size += 1
        structs = self.writer, self.namespace, self.response, self.span
        return compile_entry(write)(*map(ctypes.addressof, structs), checks_first)

    def read(self, position, context=()):
        window = Window(end=LEAD_LEN)
        window.tokens[:LEAD_LEN] = [*[-9] * LEAD_LEN, *context][-LEAD_LEN:]
        sources, window_address = map(ctypes.addressof, (self.sources, window))
        return compile_entry(read)(sources, position, window_address)


@pytest.mark.parametrize("blocks_before", [0, 2**31 - 900, 2**32 - 900])
def test_interleaved_responses_read_back_with_their_true_match_lengths(blocks_before):
    rng, corpus = random.Random(0), CorpusMemory(1 << 20)
    corpus.control.blocks_taken += blocks_before
    corpus.control.blocks_swept += blocks_before
    names = ["a", "b" * 200, "c" * 255]
    workers = [Worker(corpus, name) for name in names]
    texts, positions = [[], [], []], [[], [], []]
    for _ in range(9000):
        number = rng.randrange(3)
        texts[number].append(rng.choice([0, 2**31 - 1]))
        positions[number].append(workers[number].write(texts[number][-1]))
    for _ in range(2000):
        number = rng.randrange(3)
        text = texts[number]
        end = rng.choice([rng.randrange(len(text)), rng.randrange(70)])
        matched = min(end, rng.randrange(60))
        found = workers[number].read(positions[number][end], [5, *text[end - matched : end]])
        assert found == (text[end], min(matched, MATCH_LEN_MAX))
        assert workers[number - 1].read(positions[number][end])[0] < 0
    assert dict(contents_of(corpus)) == dict(zip(names, texts, strict=True))


def test_what_a_writer_that_slept_through_a_lap_writes_is_no_one_elses_token():
    corpus = CorpusMemory(1 << 20)
    sleeper, other = Worker(corpus, "sleeper"), Worker(corpus, "other")
    stale_position = sleeper.write(666)
    corpus.control.tenants = corpus.block_count  # So that no share keeps it.
    positions = [other.write(1) for _ in range(corpus.block_count * BLOCK_CELLS)]
    for _ in range(30):
        sleeper.write(666, checks_first=False)  # It had passed its check before it slept.
    ring = np.frombuffer(corpus.memory, np.int32)
    assert (ring == 666).sum() >= 30
    assert {other.read(position)[0] for position in positions} == {-1, 1}
    assert sleeper.read(stale_position)[0] < 0
    assert {token for _, tokens in contents_of(corpus) for token in tokens} == {1}

"""Add tokens to the corpus: write them to their response's blocks, and count them in the table."""

import ctypes
from collections.abc import Callable
from typing import Final

from ngramd.daemon.corpus.blocks import Response, refresh, resume_response, write_value
from ngramd.daemon.corpus.contents import Contents
from ngramd.daemon.corpus.counting import SLICE_LEN, Tally, count_response_start, count_slice
from ngramd.daemon.corpus.layout import BLOCK_SHIFT, CorpusMemory, CorpusView
from ngramd.daemon.corpus.table import Table, salt_table
from ngramd.shm.namespaces import Namespace
from ngramd.shm.native.arithmetic import LOW_32_BITS
from ngramd.shm.native.compiler import compile_entry, kernel
from ngramd.shm.native.memory import Int32Array, Span, struct_at, words
from ngramd.shm.native.structs import Struct, struct

_NAMESPACE_BYTES: Final = ctypes.sizeof(Namespace)


@struct
class Writer(Struct):
    """One process's. Any number may write at once."""

    tally: Tally
    corpus: CorpusView
    table: Table


@struct
class _Load(Struct):
    """A `Contents`, for compiled code."""

    writer: Writer
    response: Response
    namespaces: int  # An address.
    namespace_numbers: Span
    lengths: Span
    tokens: Span


@kernel
def aim_at_corpus(table: Table, corpus: CorpusView, namespace: Namespace) -> None:
    refresh(corpus)
    table.buckets = corpus.buckets
    table.bucket_count = corpus.bucket_count
    table.position_limit = corpus.block_limit << BLOCK_SHIFT
    table.lifetime = corpus.block_count << BLOCK_SHIFT
    salt_table(table, namespace.words[0] << 32 | namespace.words[1] & LOW_32_BITS)


@kernel
def store_tokens(
    writer: Writer,
    namespace: Namespace,
    response: Response,
    tokens: Int32Array,
    start: int,
    stop: int,
) -> None:
    """Add these tokens to a response, whose earlier ones lie just before them."""
    corpus, table, tally = writer.corpus, writer.table, writer.tally
    for first in range(start, stop, SLICE_LEN):
        count = min(stop - first, SLICE_LEN)
        resume_response(corpus, namespace, response)
        for offset in range(count):
            write_value(corpus, namespace, response, tokens[first + offset])
            tally.positions[offset] = response.last_position
        aim_at_corpus(table, corpus, namespace)
        count_slice(table, tally, tokens, first, count, response.length)
        count_response_start(table, tally, count, response.length)
        response.length += count


def compile_loader() -> Callable[[CorpusMemory, Contents], None]:
    """Return a function that stores whole responses, in their order, in one compiled call."""
    store_all = compile_entry(_store_all, nogil=True)

    def load(corpus: CorpusMemory, contents: Contents) -> None:
        namespaces = (Namespace * len(contents.namespaces))(*map(Namespace.of, contents.namespaces))
        spans = (Span(array.ctypes.data, len(array)) for array in contents[1:])
        job = _Load(Writer(corpus=corpus.view()), Response(), ctypes.addressof(namespaces), *spans)
        store_all(ctypes.addressof(job))

    return load


def _store_all(address: int) -> None:
    load = struct_at(_Load, address)
    response, start = load.response, 0
    for number in range(load.lengths.size):
        place = load.namespaces + words(load.namespace_numbers)[number] * _NAMESPACE_BYTES
        stop = start + words(load.lengths)[number]
        response.first_block = 0  # It has not begun.
        namespace = struct_at(Namespace, place)
        store_tokens(load.writer, namespace, response, words(load.tokens), start, stop)
        start = stop
